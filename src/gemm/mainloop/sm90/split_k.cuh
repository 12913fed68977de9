#pragma once

#include "device/sm90/cluster.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm90/block.cuh"

namespace merganser::matmul::sm90 {

// Split-K within a cluster, reduced through distributed shared memory. Each block leaves its
// accumulator in its stages, and each patch is then read from all of them by one warp, in the order
// of their ranks. So there is no workspace and no second launch, and the bits repeat. Such a
// cluster takes only one tile.
//
// It reads from kSplitsAtOnce blocks at a time: as many as the tile has registers for.
template <typename Tile, int kSplitsAtOnce>
class SplitKReducer {
  using Strips = float4[Tile::kStrips][sizeof(Strip) / sizeof(float4)][kWarpSize];
  // `gather` may read a little past the last warp's.
  static_assert((Tile::kConsumerWarps + 1) * sizeof(Strips) <=
                Tile::kStages * sizeof(typename Tile::Stage));

 public:
  // Warps of the same `turn` finish the same patches.
  __device__ SplitKReducer(Tile::Stage* stages, int warp, int turn, const Tiling& tiling,
                           ClusterCoord coord)
      : strips_(reinterpret_cast<Strips*>(stages)[warp]),
        turn_(turn),
        tiling_(tiling),
        coord_(coord) {}

  // By every consumer warp of the cluster, with its narrowed area, whose totals it then has. It
  // must call cluster::wait before it exits.
  __device__ __forceinline__ void reduce(Strip (&acc)[Tile::kStrips], const Place& area,
                                         bool halves) const {
    constexpr int kBarrier = 1;
    device::named_barrier_sync(
        kBarrier,
        Tile::kConsumerWarps * kWarpSize);  // The stages have no more readers.
    if (area.rows > 0) {
#pragma unroll
      for (int i = 0; i < 4 * Tile::kStrips; ++i) {
        const float* x = quad(acc, i);
        strips_[i / 4][i % 4][device::lane_index()] = {x[0], x[1], x[2], x[3]};
      }
    }
    device::cluster::arrive_publishing();
    device::cluster::wait();
    if (area.rows > 0) gather(acc, area.columns, halves);
    device::cluster::arrive();
  }

  // Narrows a warp's area to the columns that it finishes.
  __device__ void narrow(Place& area, bool halves) const {
    const int patch_columns = (halves ? 1 : 2) * Strip::kColumns;
    area.column += first_patch() * patch_columns;
    area.columns = min(area.columns - first_patch() * patch_columns, patches() * patch_columns);
  }

 private:
  static constexpr int kPatches = ceil_div(Tile::kStrips, 2);

  [[nodiscard]] __device__ int patches() const { return ceil_div(kPatches, tiling_.splits); }
  // The shares rotate with the turn, to spread narrow tiles over the blocks.
  [[nodiscard]] __device__ int first_patch() const {
    return (coord_.split + turn_) % tiling_.splits * patches();
  }

  // Puts the totals of those columns where the accumulator of such an area belongs.
  __device__ __forceinline__ void gather(Strip (&acc)[Tile::kStrips], int columns,
                                         bool halves) const {
    const int first = first_patch();
#pragma unroll
    for (Strip& strip : acc) strip = {};
    const std::uint32_t start =
        device::shared_address(&strips_[halves ? first : 2 * first][0][device::lane_index()]);
#pragma unroll
    for (int pair = 0; pair < Tile::kStrips; pair += 2) {
      const auto wanted = [&](int strip) {
        return (halves ? strip % kPatches : strip) * Strip::kColumns < columns;
      };
      if (!wanted(pair) && !wanted(pair + 1)) continue;
#pragma unroll 1
      for (int split = 0; split < tiling_.splits; split += kSplitsAtOnce)
        add(acc, pair, start, split);
    }
  }

  // Adds two strips from each of a few blocks, whose latencies then overlap.
  __device__ __forceinline__ void add(Strip (&acc)[Tile::kStrips], int pair, std::uint32_t start,
                                      int split) const {
    float4 parts[kSplitsAtOnce][8]{};
#pragma unroll
    for (int from = 0; from < kSplitsAtOnce; ++from) {
      if (split + from >= tiling_.splits) break;
      const int rank = (split + from) * tiling_.multicast_blocks() + coord_.multicast_rank;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        parts[from][i] =
            device::cluster::read(start + (4 * pair + i) * sizeof(strips_[0][0]), rank);
    }
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int i = 0; i < min(8, 4 * (Tile::kStrips - pair)); ++i) {
        float* x = quad(acc, 4 * pair + i);
        x[0] += part[i].x;
        x[1] += part[i].y;
        x[2] += part[i].z;
        x[3] += part[i].w;
      }
    }
  }

  __device__ static auto* quad(auto& acc, int i) {
    return &acc[i / 4].fragments[i % 4 / 2].x[i % 2 * 4];
  }

  Strips& strips_;
  int turn_;
  const Tiling& tiling_;
  ClusterCoord coord_;
};

}  // namespace merganser::matmul::sm90
