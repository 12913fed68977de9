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
  // `gather` may read a little past the last warp's.
  static_assert((B::kConsumerWarps + 1) * sizeof(Strips) <= B::kStages * sizeof(typename B::Stage));

 public:
  __device__ SplitSums(B::Stage* ring, int warp, const Tiling& tiling, Seat seat)
      : strips_(reinterpret_cast<Strips*>(ring)[warp]), warp_(warp), tiling_(tiling), seat_(seat) {}

  // By every consumer warp of the cluster, with its narrowed area, whose totals it then has. It
  // must call cluster::wait before it exits.
  __device__ __forceinline__ void total(Strip (&sums)[B::kStrips], const Place& area,
                                        bool halves) const {
    constexpr int kBarrier = 1;
    device::sync_group(kBarrier, B::kConsumerWarps * kWarpSize);  // The ring has no more readers.
    if (area.rows > 0) {
#pragma unroll
      for (int i = 0; i < 4 * B::kStrips; ++i) {
        const float* x = quad(sums, i);
        strips_[i / 4][i % 4][device::lane_index()] = {x[0], x[1], x[2], x[3]};
      }
    }
    device::cluster::arrive_publishing();
    device::cluster::wait();
    if (area.rows > 0) gather(sums, area.columns, halves);
    device::cluster::arrive();
  }

  // Narrows a warp's area to the columns that it finishes.
  __device__ void narrow(Place& area, bool halves) const {
    const int patch_columns = (halves ? 1 : 2) * Strip::kColumns;
    area.column += first_patch() * patch_columns;
    area.columns = min(area.columns - first_patch() * patch_columns, patches() * patch_columns);
  }

 private:
  static constexpr int kPatches = ceil_div(B::kStrips, 2);
  // As many as there are registers for.
  static constexpr int kSplitsAtOnce = B::kGroups > 2 || B::kStrips > 6 ? 1
                                       : B::kStrips > 4                 ? 2
                                                                        : 4;

  [[nodiscard]] __device__ int patches() const { return ceil_div(kPatches, tiling_.splits); }
  // The shares rotate with the warp, to spread narrow tiles over the blocks.
  [[nodiscard]] __device__ int first_patch() const {
    return (seat_.split + warp_) % tiling_.splits * patches();
  }

  // Puts the totals of those columns where the sums of such an area belong.
  __device__ __forceinline__ void gather(Strip (&sums)[B::kStrips], int columns,
                                         bool halves) const {
    const int first = first_patch();
#pragma unroll
    for (Strip& strip : sums) strip = {};
    const std::uint32_t start =
        device::shared_address(&strips_[halves ? first : 2 * first][0][device::lane_index()]);
#pragma unroll
    for (int pair = 0; pair < B::kStrips; pair += 2) {
      const auto wanted = [&](int strip) {
        return (halves ? strip % kPatches : strip) * Strip::kColumns < columns;
      };
      if (!wanted(pair) && !wanted(pair + 1)) continue;
#pragma unroll 1
      for (int split = 0; split < tiling_.splits; split += kSplitsAtOnce)
        add(sums, pair, start, split);
    }
  }

  // Adds two strips from each of a few blocks, whose latencies then overlap.
  __device__ __forceinline__ void add(Strip (&sums)[B::kStrips], int pair, std::uint32_t start,
                                      int split) const {
    float4 parts[kSplitsAtOnce][8]{};
#pragma unroll
    for (int from = 0; from < kSplitsAtOnce; ++from) {
      if (split + from >= tiling_.splits) break;
      const int rank = (split + from) * tiling_.sharers() + seat_.sharer;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        parts[from][i] =
            device::cluster::read(start + (4 * pair + i) * sizeof(strips_[0][0]), rank);
    }
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int i = 0; i < min(8, 4 * (B::kStrips - pair)); ++i) {
        float* x = quad(sums, 4 * pair + i);
        x[0] += part[i].x;
        x[1] += part[i].y;
        x[2] += part[i].z;
        x[3] += part[i].w;
      }
    }
  }

  __device__ static auto* quad(auto& sums, int i) {
    return &sums[i / 4].tiles[i % 4 / 2].x[i % 2 * 4];
  }

  Strips& strips_;
  int warp_;
  const Tiling& tiling_;
  Seat seat_;
};

}  // namespace merganser::matmul::hopper
