#include "device/cluster_limit.h"
#include "device/launch.cuh"

namespace merganser::device {
namespace {

// Never launched: it stands for every kernel in the occupancy query.
__global__ void cluster_probe_kernel() {}

}  // namespace

int detail::query_max_cluster_blocks(const Context& context) {
  constexpr std::size_t kWholeMultiprocessor = 200 << 10;
  for (int blocks = 16; blocks > kSureClusterBlocks; blocks /= 2) {
    const LaunchShape shape{.blocks = static_cast<unsigned>(blocks),
                            .threads = 128,
                            .shared_bytes = kWholeMultiprocessor,
                            .cluster_blocks = blocks};
    int clusters = 0;
    with_config(cluster_probe_kernel, shape, context, [&](const cudaLaunchConfig_t& config) {
      // A size that the card lacks gives no clusters, or an error.
      if (cudaOccupancyMaxActiveClusters(&clusters, cluster_probe_kernel, &config) != cudaSuccess)
        cudaGetLastError();
    });
    if (clusters > 0) return blocks;
  }
  return kSureClusterBlocks;
}

}  // namespace merganser::device
