#pragma once

#include <cstddef>

#include "core/cuda_status.h"
#include "merganser/context.h"

namespace merganser::device {

struct LaunchShape {
  dim3 blocks;
  int threads;
  std::size_t shared_bytes = 0;
};

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Context& context,
            const std::type_identity_t<Parameters>&... arguments) {
  constexpr std::size_t kSharedBytesWithoutOptIn = 48 << 10;
  if (shape.shared_bytes > kSharedBytesWithoutOptIn) {
    gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(shape.shared_bytes)),
               "reserving shared memory");
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(context.stream)};
  gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace merganser::device
