#pragma once

#include "device/cluster.cuh"
#include "gemm/hopper/ring.cuh"

namespace merganser::matmul::hopper {

// Adds up the sums of the blocks that split a tile's depth. Each leaves its own in its ring, and
// each patch is then read from all of them by one warp, in the order of their ranks. So there is no
// workspace and no second launch, and the bits repeat. Such a cluster takes only one tile.
template <typename B>
class SplitSums {
  using Strips = float4[B::kStrips][sizeof(Strip) / sizeof(float4)][kWarpSize];
  static_assert(B::kConsumerWarps * sizeof(Strips) <= B::kStages * sizeof(typename B::Stage));

 public:
  __device__ SplitSums(B::Stage* ring, int warp, const Tiling& tiling, Seat seat)
      : strips_(reinterpret_cast<Strips*>(ring)[warp]), warp_(warp), tiling_(tiling), seat_(seat) {}

  // By every consumer warp of the cluster.
  __device__ void publish(const Strip (&sums)[B::kStrips], bool has_rows) const {
    constexpr int kBarrier = 1;
    device::sync_group(kBarrier, B::kConsumerWarps * kWarpSize);  // The ring has no more readers.
    if (has_rows) {
#pragma unroll
      for (int i = 0; i < 4 * B::kStrips; ++i) {
        const float* x = &sums[i / 4].tiles[i % 4 / 2].x[i % 2 * 4];
        strips_[i / 4][i % 4][device::lane_index()] = {x[0], x[1], x[2], x[3]};
      }
    }
    device::cluster::arrive_publishing();
    device::cluster::wait();
  }

  [[nodiscard]] __device__ bool owns(int patch) const {
    return (warp_ + patch) % tiling_.splits == seat_.split;
  }

  __device__ void total(Strip (&totals)[2], const int (&indices)[2]) const {
    totals[0] = totals[1] = {};
#pragma unroll 1
    for (int rank = seat_.sharer; rank < tiling_.cluster_blocks(); rank += tiling_.sharers()) {
      float4 parts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        parts[i] = device::cluster::read(
            device::shared_address(&strips_[indices[i / 4]][i % 4][device::lane_index()]), rank);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float* x = &totals[i / 4].tiles[i % 4 / 2].x[i % 2 * 4];
        x[0] += parts[i].x;
        x[1] += parts[i].y;
        x[2] += parts[i].z;
        x[3] += parts[i].w;
      }
    }
  }

 private:
  Strips& strips_;
  int warp_;
  const Tiling& tiling_;
  Seat seat_;
};

}  // namespace merganser::matmul::hopper
