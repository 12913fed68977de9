#pragma once

#include "delta/kda/prepare.cuh"
#include "delta/kda/reset.cuh"

namespace merganser::delta {

// Prepares kCount slices of a chunk, by one warp. What gates beyond the floor need is done before
// and after the usual loop, or in its place, for it has no registers to spare.
template <unsigned kCount, typename Chunk>
class Preparation {
 public:
  __device__ Preparation(Chunk& chunk, unsigned first) : chunk_(chunk), first_(first) {
    const unsigned piece = lane_index() % kPieces;
    const uint4 gammas = reinterpret_cast<const uint4*>(&chunk.gamma[first * kTile])[piece];
    const uint4 excess =
        reinterpret_cast<const uint4*>(chunk.edges[first + piece / 4].excess)[piece % 4];
    has_reset_ = __any_sync(kAllLanes, (gammas.x | gammas.y | gammas.z | gammas.w) >> 31 != 0) != 0;
    // None is above one, so any other lacks one of its bits.
    has_excess_ = __any_sync(kAllLanes, (excess.x & excess.y & excess.z & excess.w) !=
                                            EdgeDecays::kNoExcess) != 0;
  }

  // Rewrites the slices as K+, Q+ and K^, and returns their share of the sums.
  template <typename T, bool kWithQueries>
  __device__ ChannelSums run(const KdaProblem& problem, const Item& item,
                             const TokenRange& rest) const {
    if (has_reset_) [[unlikely]]
      return prepare_exactly<T, kWithQueries, kCount>(chunk_, first_, problem, item, rest);
    if (has_excess_) apply_lower_excess();
    const ChannelSums sums = prepare_slices<T, kWithQueries, kCount>(chunk_, first_);
    if (has_excess_) apply_upper_excess<(kWithQueries ? 2 : 1) * kTokenTiles>();
    return sums;
  }

 private:
  static constexpr unsigned kPieces = kCount * kTile / 4;  // of four channels
  static constexpr unsigned kTileBytes = sizeof(Chunk::keys_queries[0]) / (2 * kTokenTiles);

  // Read anew, or what follows from it would be kept in the registers of the usual loop.
  __device__ static unsigned fresh_lane() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
  }

  // Whatever crosses the lower tile's first gate goes through the upper tile's total.
  __device__ void apply_lower_excess() const {
    if (const unsigned piece = fresh_lane(); piece < kPieces) {
      EdgeDecays& edges = chunk_.edges[first_ + piece / 4];
      auto& total = reinterpret_cast<float4*>(edges.totals[0])[piece % 4];
      const uint2 pairs = reinterpret_cast<const uint2*>(edges.excess[1])[piece % 4];
      const float2 low = unpack<bf16>(pairs.x), high = unpack<bf16>(pairs.y);
      total = {total.x * low.x, total.y * low.y, total.z * high.x, total.w * high.y};
    }
    __syncwarp();
  }

  // Only the state crosses the upper tile's, on its way to K+ and Q+.
  template <int kTiles>
  __device__ void apply_upper_excess() const {
    __syncwarp();
    const unsigned lane = fresh_lane();
    const auto address = [&](unsigned slice, int tile) {
      return tile * kTileBytes + shared_address(chunk_.keys_queries[slice / 4].at(
                                     lane % kTile, slice % 4 * kTile + lane / kTile * 8));
    };
    // The compiler cannot move a load above a store.
    constexpr unsigned kAtOnce = kCount < 2 ? kCount : 2;
#pragma unroll 1
    for (unsigned first = first_; first < first_ + kCount; first += kAtOnce) {
      PackedTile<bf16> tiles[kAtOnce * kTiles];
#pragma unroll
      for (int i = 0; i < kAtOnce * kTiles; ++i) {
        const unsigned slice = first + i / kTiles;
        const uint2 excess =
            reinterpret_cast<const uint2*>(chunk_.edges[slice].excess[0])[lane % 4];
        tiles[i] = by_columns(load_tile<bf16>(address(slice, i % kTiles)), excess);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kTiles; ++i)
        store_tile(tiles[i], address(first + i / kTiles, i % kTiles));
    }
  }

  __device__ static PackedTile<bf16> by_columns(PackedTile<bf16> tile, uint2 factors) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto& pair = reinterpret_cast<__nv_bfloat162&>(tile.x[i]);
      pair = __hmul2(pair, reinterpret_cast<const __nv_bfloat162&>(i < 2 ? factors.x : factors.y));
    }
    return tile;
  }

  Chunk& chunk_;
  unsigned first_;
  bool has_reset_, has_excess_;
};

}  // namespace merganser::delta
