#pragma once

#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm90/scheduler.h"

namespace merganser::matmul::sm90 {

// The dense product's Scheduler. Each role finds the tiles for itself, so there is no queue.
struct StaticScheduler {
  static constexpr bool kHasWarp = false;
  static constexpr bool kRagged = false;
  static constexpr bool kSplitsK = true;

  template <int kStages>
  struct Shared {
    __device__ static void init() {}
    __device__ static void pace(int /*k_tile*/, int /*k_tiles*/) {}
  };

  TileScheduler tiles;
  unsigned clusters;  // one for each tile, if they split K

  StaticScheduler(const Product& p, const Tiling& tiling, int k_tiles, int multiprocessors)
      : tiles(p, tiling, k_tiles), clusters(tiles.cluster_tiles()) {
    if (tiling.splits == 1)
      clusters = std::min<unsigned>(clusters, multiprocessors / tiling.cluster_blocks());
  }

  template <typename Block>
  class Cursor {
   public:
    __device__ explicit Cursor(const Block& block) : block_(block), index_(block.cluster) {}

    [[nodiscard]] __device__ bool valid() const { return index_ < tiles().cluster_tiles(); }
    [[nodiscard]] __device__ int k_tiles() const { return tiles().k_tiles(index_, block_.coord); }
    [[nodiscard]] __device__ WorkTile work() const { return tiles().work(index_, block_.coord); }
    __device__ void advance() { index_ += block_.scheduler.clusters; }

    // Pinned, so that the divisions stay where a consumer has time for them.
    __device__ Place output() {
      device::pin(index_);
      const WorkTile tile = work();
      return {{tile.batch[0], tile.batch[1]}, tile.row, tile.column, tile.row_end - tile.row, 0};
    }

    __device__ static void finish(int /*warp*/) {}

   private:
    [[nodiscard]] __device__ const TileScheduler& tiles() const { return block_.scheduler.tiles; }

    const Block& block_;
    unsigned index_;
  };
};

}  // namespace merganser::matmul::sm90
