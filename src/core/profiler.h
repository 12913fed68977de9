#pragma once

#include <string_view>

// NVTX ranges, in the domain "Merganser".
namespace merganser::profiler {

// Whether a tool such as Nsight Systems listens.
bool is_attached();

// Names a scope, if one does.
class Range {
 public:
  explicit Range(std::string_view name);
  ~Range();  // NOLINT(performance-trivially-destructible): it is so only without CUDA
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

}  // namespace merganser::profiler
