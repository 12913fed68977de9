#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "merganser/export.h"

namespace merganser::gpu {

// Throws CudaError, naming `action`, unless `status` is success.
MERGANSER_API void check(cudaError_t status, std::string_view action);

}  // namespace merganser::gpu
