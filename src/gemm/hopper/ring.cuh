#pragma once

#include <algorithm>

#include "device/pipeline.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/hopper/scheduler.h"

// A block's shared memory: a ring of operand stages, which TMA fills and wgmma reads.
#ifndef DEV_BAND
#define DEV_BAND 2048
#define DEV_FETCH gpu::Fetch::bytes_256
#endif
namespace merganser::matmul::hopper {

inline constexpr int kStepBytes = 128;  // of each row of an operand, in a stage
inline constexpr int kGroupRows = 64;   // of a warpgroup's sums, and of a transposed operand's box
inline constexpr int kGroupWarps = 4;

// One warpgroup loads, and one multiplies for each 64 rows.
template <int kTileRows, int kTileColumns>
struct Block {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStrips = kColumns / Strip::kColumns;
  static constexpr int kConsumerWarps = kRows / Strip::kRows;
  static constexpr int kThreads = (kGroupWarps + kConsumerWarps) * kWarpSize;

  struct alignas(1024) Stage {
    char a[kRows][kStepBytes];
    char b[ceil_div(kColumns, kGroupRows) * kGroupRows][kStepBytes];
  };
  struct Signals {
    device::Handover<> filled;
    device::Handover<> emptied;
  };

  // The rest of the 227 KB is for signals and block scales.
  static constexpr int kBytes = 224 << 10;
  static constexpr int kSlotBytes = kConsumerWarps * sizeof(Slot);
#ifndef DEV_SLOTS
#define DEV_SLOTS 3
#endif
  static constexpr int kStages = (kBytes - DEV_SLOTS * kSlotBytes) / sizeof(Stage);
  static constexpr int kSlots = (kBytes - kStages * sizeof(Stage)) / kSlotBytes;

  using Cursor = device::RingCursor<Signals, kStages>;
  using Io = StripIo<Tier::sm90, kSlots>;

  // `Extra` is what else a main loop keeps for each stage.
  template <typename Extra>
  struct Shared {
    Stage stages[kStages];
    Slot slots[kConsumerWarps][kSlots];
    Signals signals[kStages];
    Extra extras[kStages];
  };
};

// A consumer warp's hold on the ring. A stage is free once the warps of every block that shares its
// loads have let it go.
template <typename B>
class Consumer {
 public:
  __device__ Consumer(B::Signals (&signals)[B::kStages], const Tiling& tiling, Seat seat)
      : cursor_(signals),
        tells_(device::lane_index() < tiling.sharers()),
        told_(seat.split * tiling.sharers() + (tells_ ? device::lane_index() : 0)) {}

  // The index of the next stage, once it is filled.
  __device__ int take() {
    const int index = cursor_.index();
    cursor_->filled.wait(cursor_.lap());
    cursor_.advance();
    return index;
  }

  __device__ void release(B::Signals& signals) const {
    signals.emptied.arrive_in_block_if(tells_, told_);
  }

 private:
  B::Cursor cursor_;
  bool tells_;
  int told_;
};

}  // namespace merganser::matmul::hopper
