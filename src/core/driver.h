#pragma once

#include <cuda.h>

#include <cstdint>

#include "merganser/context.h"

// The driver's own API, for what the runtime cannot tell. It is looked up at run time, so that the
// library loads where there is no driver.
namespace merganser::gpu::driver {

// The function as of this version of CUDA. Throws CudaError if the driver lacks it.
void* find(const char* name, unsigned version);

template <typename Function>
Function find_as(const char* name, unsigned version) {
  return reinterpret_cast<Function>(find(name, version));
}

// Of this thread. Null if it has none.
CUcontext current_context();
// Unlike cudaSetDevice, it never creates one.
CUresult set_current_context(CUcontext context);

// Where the stream's work runs, which for a green context's stream need not be the current one.
// Not while the stream is capturing.
CUcontext context_of_stream(const Context& context);
// Unlike its address, a context's id is never used again.
std::uint64_t id_of(CUcontext context);

}  // namespace merganser::gpu::driver
