#pragma once

#include <cstddef>
#include <mutex>

#include "core/cuda_status.h"
#include "core/gpu.h"
#include "merganser/context.h"

namespace merganser::device {

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  int cluster_blocks = 1;
};

namespace detail {

// The limit only grows, for another thread may be about to launch the kernel with more.
template <typename Kernel>
void allow_shared_bytes(Kernel kernel, int bytes) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's limits");
  if (attributes.maxDynamicSharedSizeBytes >= bytes) return;
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
}

// Opts in to what the shape needs, and calls use(config).
template <typename Kernel, typename Use>
void with_config(Kernel kernel, const LaunchShape& shape, const Context& context, Use use) {
  constexpr std::size_t kSharedBytesWithoutOptIn = 48 << 10;
  constexpr int kClusterBlocksWithoutOptIn = 8;
  if (shape.shared_bytes > kSharedBytesWithoutOptIn)
    allow_shared_bytes(kernel, static_cast<int>(shape.shared_bytes));
  if (shape.cluster_blocks > kClusterBlocksWithoutOptIn) {
    gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allowing a large cluster");
  }
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  use(cudaLaunchConfig_t{.gridDim = shape.blocks,
                         .blockDim = shape.threads,
                         .dynamicSmemBytes = shape.shared_bytes,
                         .stream = static_cast<cudaStream_t>(context.stream),
                         .attrs = &cluster,
                         .numAttrs = shape.cluster_blocks > 1 ? 1U : 0U});
}

}  // namespace detail

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Context& context,
            const std::type_identity_t<Parameters>&... arguments) {
  detail::with_config(kernel, shape, context, [&](const cudaLaunchConfig_t& config) {
    gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  });
}

// How many clusters of this shape the card runs at once. A lone block counts as a cluster.
template <typename Kernel>
int resident_clusters(Kernel kernel, const LaunchShape& shape, const Context& context) {
  int count = 0;
  detail::with_config(kernel, shape, context, [&](const cudaLaunchConfig_t& config) {
    const auto threads = static_cast<int>(shape.threads.x * shape.threads.y);
    gpu::check(shape.cluster_blocks > 1 ? cudaOccupancyMaxActiveClusters(&count, kernel, &config)
                                        : cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                              &count, kernel, threads, shape.shared_bytes),
               "finding a kernel's occupancy");
  });
  if (shape.cluster_blocks == 1) count *= device_info(context.device).multiprocessors;
  return count;
}

}  // namespace merganser::device
