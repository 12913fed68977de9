#pragma once

#include "gemm/epilogue/strip_io.cuh"
#include "gemm/mainloop/sm90/formats.cuh"
#include "gemm/mainloop/sm90/split_k.cuh"

namespace merganser::matmul::sm90 {

// The usual Tile: a consumer warpgroup for each 64 rows, which runs the Format's main loop and then
// the Epilogue.
template <int kTileRows, int kTileColumns, typename Format, typename Epilogue>
struct RowTile {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStrips = ceil_div(kColumns, Strip::kColumns);
  static constexpr int kConsumerWarps = kRows / Strip::kRows;
  static constexpr int kBoxRows = kWarpgroupRows;  // where rows are ragged

  struct alignas(1024) Stage {
    char a[kRows][kTileKBytes];
    char b[ceil_div(kColumns, kWarpgroupRows) * kWarpgroupRows][kTileKBytes];
  };
  using StageScales = Format::StageScales;

  static constexpr int kBytes = 227 << 10;
  static constexpr int kStageBytes =
      sizeof(Stage) + sizeof(device::StageBarriers<>) + sizeof(StageScales);
  // Staging buffers come in pairs.
  static constexpr int kStagingBytes = kConsumerWarps * 2 * sizeof(StagingBuffer);
  static constexpr int kStages = (kBytes - kStagingBytes) / kStageBytes;
  static constexpr int kStagingBuffers = (kBytes - kStages * kStageBytes) / kStagingBytes * 2;
  using Staging = StagingBuffer[kConsumerWarps][kStagingBuffers];

  int columns;  // of the product, or of each half
  bool pairs_halves;
  Format format;
  Epilogue epilogue;

  RowTile(const Product& p, const Epilogue& epilogue)
      : columns(p.pairs_halves ? p.n / 2 : p.n),
        pairs_halves(p.pairs_halves),
        format(p),
        epilogue(epilogue) {}

  template <typename Block>
  class Consumer {
   public:
    __device__ Consumer(const RowTile& tile, const Block& block, int warp)
        : tile_(tile), block_(block), warp_(warp), io_(block.shared.staging[warp]) {
      if constexpr (requires { tile.epilogue.prefetch_maps(); }) {
        if (warp == 0 && device::elect_one()) tile.epilogue.prefetch_maps();
      }
    }

    // A warpgroup without rows leaves the tensor cores to the other.
    [[nodiscard]] __device__ bool takes_part(const Place& output) const {
      return output.rows > warpgroup() * kWarpgroupRows && output.column < tile_.columns;
    }

    __device__ __forceinline__ void run(Block::Cursor& cursor,
                                        PipelineConsumer<RowTile>& pipeline) {
      if (prefetches(tile_.epilogue)) [[unlikely]]
        prefetch(area_in(cursor.output()));
      const int k_tiles = cursor.k_tiles();
      Accumulator acc;
      tile_.format.start(acc.strips, block_.shared, pipeline, warpgroup(), k_tiles);

      // The last wgmmas are still in flight, so this costs nothing here.
      const Place area = area_in(cursor.output());
      const bool writes = area.rows > 0 && area.columns > 0;
      acc.cover(area, gap());
      const auto loaded = load_ahead(acc, writes);

      tile_.format.finish(acc.strips, pipeline);
      if (splits_k() || k_tiles == 0) [[unlikely]] {
        if (k_tiles == 0) clear(acc.strips);
        if (splits_k()) split_k().reduce(acc.strips, area, halves());
      }
      if (!writes) return;
      if constexpr (TakesWarpAccumulator<Epilogue>) {
        tile_.epilogue(acc, io_, loaded);
      } else {
        finish_by_patches(acc, area);
      }
    }

    __device__ void finish() { io_.finish(); }

   private:
    using Accumulator = WarpAccumulator<kStrips>;

    [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
    [[nodiscard]] __device__ bool halves() const {
      return kColumns % (2 * Strip::kColumns) == 0 && tile_.pairs_halves;
    }
    [[nodiscard]] __device__ int gap() const { return halves() ? tile_.columns : 0; }
    [[nodiscard]] __device__ bool splits_k() const {
      return Block::Scheduler::kSplitsK && block_.tiling.splits > 1;
    }
    [[nodiscard]] __device__ auto split_k() const {
      constexpr int kAtOnce = kConsumerWarps > 8 || kStrips > 6 ? 1 : kStrips > 4 ? 2 : 4;
      return SplitKReducer<RowTile, kAtOnce>(block_.shared.stages, warp_, warp_, block_.tiling,
                                             block_.coord);
    }

    // What this warp finishes of a tile; with halves, in the first.
    [[nodiscard]] __device__ Place area_in(Place output) const {
      output.row += warp_ * Strip::kRows;
      output.rows = min(output.rows - warp_ * Strip::kRows, Strip::kRows);
      output.columns = min(tile_.columns - output.column, halves() ? kColumns / 2 : kColumns);
      if (splits_k()) split_k().narrow(output, halves());
      return output;
    }

    __device__ void prefetch(Place area) const {
      if (area.rows <= 0 || area.columns <= 0) return;
#pragma unroll 1
      for (int half = 0; half < (halves() ? 2 : 1); ++half, area.column += tile_.columns)
        prefetch_for(tile_.epilogue, area);
    }

    __device__ auto load_ahead(const Accumulator& acc, bool wanted) const {
      if constexpr (TakesWarpAccumulator<Epilogue>) {
        return wanted ? tile_.epilogue.load_ahead(acc) : decltype(tile_.epilogue.load_ahead(acc)){};
      } else {
        return nullptr;
      }
    }

    __device__ __forceinline__ void finish_by_patches(const Accumulator& acc, const Place& area) {
      const int stride = halves() ? 1 : 2;
#pragma unroll 1
      for (int first = 0; first * Strip::kColumns < area.columns; first += stride) {
        Place rest = area;
        rest.column += first * Strip::kColumns;
        rest.columns = min(area.columns - first * Strip::kColumns, stride * Strip::kColumns);
        Patch patch{.strips = {pick(acc.strips, first),
                               pick(acc.strips, first + (halves() ? kStrips / 2 : 1))}};
        patch.cover(rest, gap());
        tile_.epilogue(patch, io_);
      }
    }

    const RowTile& tile_;
    const Block& block_;
    int warp_;
    StripIo<Tier::sm90, kStagingBuffers> io_;
  };
};

}  // namespace merganser::matmul::sm90
