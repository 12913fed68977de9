#pragma once

#include <cstddef>
#include <mutex>

#include "core/cuda_status.h"
#include "core/gpu.h"
#include "device/launch_limits.h"
#include "merganser/context.h"

namespace merganser::device {

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  int cluster_blocks = 1;
};

namespace detail {

// The sm80 and sm120 tiers keep to what every card of theirs has: no clusters, and 99 KB of shared
// memory. A launch that asks for more fails on any card, so that tests on an H100 catch it.
#ifdef MERGANSER_PORTABLE_LIMITS
constexpr bool kHasPortableLimits = true;
#else
constexpr bool kHasPortableLimits = false;
#endif

// The limit only grows, for another thread may be about to launch the kernel with more.
template <bool kPortable, typename Kernel>
void allow_shared_bytes(Kernel kernel, std::size_t bytes) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's limits");
  if (kPortable && attributes.sharedSizeBytes + bytes > kPortableSharedBytes)
    refuse_as_not_portable(attributes.sharedSizeBytes + bytes, 1);
  if (attributes.maxDynamicSharedSizeBytes >= static_cast<int>(bytes)) return;
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(bytes)),
             "reserving shared memory");
}

// Checks the tier's limits, opts in to what the shape needs, and calls use(config).
template <bool kPortable = kHasPortableLimits, typename Kernel, typename Use>
void with_config(Kernel kernel, const LaunchShape& shape, const Context& context, Use use) {
  constexpr std::size_t kSharedBytesWithoutOptIn = 48 << 10;
  constexpr int kClusterBlocksWithoutOptIn = 8;
  if (kPortable && shape.cluster_blocks > 1)
    refuse_as_not_portable(shape.shared_bytes, shape.cluster_blocks);
  // Static shared memory is at most 48 KB, so a kernel that needs no opt-in is within the limit.
  if (shape.shared_bytes > kSharedBytesWithoutOptIn)
    allow_shared_bytes<kPortable>(kernel, shape.shared_bytes);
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

// kPortable is never given. It keeps the linker from merging the copies of different tiers.
template <bool kPortable = detail::kHasPortableLimits, typename... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Context& context,
            const std::type_identity_t<Parameters>&... arguments) {
  detail::with_config<kPortable>(kernel, shape, context, [&](const cudaLaunchConfig_t& config) {
    gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  });
}

// For a dynamic scheduler, before its kernel.
inline void clear_counter(int* counter, const Context& context) {
  gpu::check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(context.stream)),
             "clearing a counter");
}

// How many clusters of this shape the card runs at once, which is at least one. A lone block counts
// as a cluster.
template <bool kPortable = detail::kHasPortableLimits, typename Kernel>
int resident_clusters(Kernel kernel, const LaunchShape& shape, const Context& context) {
  int count = 0;
  detail::with_config<kPortable>(kernel, shape, context, [&](const cudaLaunchConfig_t& config) {
    const auto threads = static_cast<int>(shape.threads.x * shape.threads.y);
    gpu::check(shape.cluster_blocks > 1 ? cudaOccupancyMaxActiveClusters(&count, kernel, &config)
                                        : cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                              &count, kernel, threads, shape.shared_bytes),
               "finding a kernel's occupancy");
  });
  if (count == 0) refuse_as_too_large(shape.shared_bytes, shape.cluster_blocks);
  if (shape.cluster_blocks == 1) count *= device_info(context.device).multiprocessors;
  return count;
}

}  // namespace merganser::device
