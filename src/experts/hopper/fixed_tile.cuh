#pragma once

#include "experts/hopper/task.cuh"
#include "gemm/epilogue/fused.cuh"
#include "gemm/hopper/main_loops.cuh"

namespace merganser::experts::hopper {

namespace dense = matmul::hopper;

// The dense kernel's main loop and epilogue: a warpgroup for each 64 rows.
template <int kTileRows, int kTileColumns, typename Loop>
struct FixedTile : dense::Block<kTileRows, kTileColumns, typename Loop::Extra> {
  using Dense = dense::Block<kTileRows, kTileColumns, typename Loop::Extra>;
  static constexpr int kBoxRows = kGroupRows;
  static constexpr bool kScaled = std::is_same_v<Loop, dense::LoopFloat8>;
  static constexpr bool kMayCutDepth = !kScaled;

  struct Shared {
    Dense::Stage stages[Dense::kStages];
    matmul::Slot slots[Dense::kConsumerWarps][Dense::kSlots];
    Dense::Signals signals[Dense::kStages];
    Loop::Extra extras[Dense::kStages];
    Tasks<Dense::kStages> tasks;
    device::Handover<> wanted;
  };

  struct Options {
    int columns;  // of the product, or of each half
    bool pairs_halves;
    Loop loop;
    matmul::ForwardEpilogue epilogue;

    Options(const matmul::Product& p, const matmul::Fusion& fusion)
        : columns(p.pairs_halves ? p.n / 2 : p.n),
          pairs_halves(p.pairs_halves),
          loop(p),
          epilogue(p, fusion, Tier::sm90) {}
  };

  class Multiplier {
   public:
    __device__ Multiplier(const Options& options, Shared& shared, int warp)
        : o_(options), shared_(shared), warp_(warp), io_(shared.slots[warp]) {
      if (warp == 0 && device::elect_one()) o_.epilogue.prefetch_maps();
    }

    // A warpgroup without rows leaves the tensor cores to the other.
    [[nodiscard]] __device__ bool takes_part(const Task& task) const {
      return task.rows > group() * kGroupRows && task.column < o_.columns;
    }

    __device__ __forceinline__ void run(const Task& task, int steps,
                                        dense::Consumer<FixedTile>& ring) {
      matmul::Sheet<Dense::kStrips> sheet;
      o_.loop.start(sheet.strips, shared_, ring, group(), steps);

      const matmul::Place area = area_of(task);
      sheet.cover(area, o_.pairs_halves ? o_.columns : 0);
      using Loaded = decltype(o_.epilogue.load_ahead(sheet));
      const Loaded loaded = area.rows > 0 ? o_.epilogue.load_ahead(sheet) : Loaded{};

      o_.loop.finish(sheet.strips, ring);
      if (steps == 0) [[unlikely]]
        clear(sheet.strips);
      if (area.rows > 0) o_.epilogue(sheet, io_, loaded);
    }

    __device__ void finish() { io_.finish(); }

   private:
    [[nodiscard]] __device__ int group() const { return warp_ / dense::kGroupWarps; }

    [[nodiscard]] __device__ matmul::Place area_of(const Task& task) const {
      constexpr int kWarpRows = matmul::Strip::kRows;
      return {.batch = {0, task.group},
              .row = task.row + warp_ * kWarpRows,
              .column = task.column,
              .rows = min(task.rows - warp_ * kWarpRows, kWarpRows),
              .columns = min(o_.columns - task.column, kTileColumns / (o_.pairs_halves ? 2 : 1))};
    }

    const Options& o_;
    Shared& shared_;
    int warp_;
    Dense::Io io_;
  };
};

}  // namespace merganser::experts::hopper
