// Stands in for profiler_cuda.cpp in a build without CUDA, whose toolkit has NVTX's headers.
#include "core/profiler.h"

namespace merganser::profiler {

bool is_attached() { return false; }

Range::Range(std::string_view /*name*/) {}
Range::~Range() = default;

}  // namespace merganser::profiler
