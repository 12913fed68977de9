#pragma once

#include "device/pipeline.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/hopper/scheduler.h"
#include "gemm/hopper/tilings.h"

// A block's shared memory: a ring of operand stages, which TMA fills and wgmma reads.
namespace merganser::matmul::hopper {

inline constexpr int kGroupWarps = 4;

// One warpgroup loads, and one multiplies for each 64 rows. `Extra` is what else the main loop
// keeps for each stage.
template <int kTileRows, int kTileColumns, typename Extra>
struct Block {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStrips = ceil_div(kColumns, Strip::kColumns);
  static constexpr int kGroups = kRows / kGroupRows;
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

  static constexpr int kBytes = 227 << 10;
  static constexpr int kStageBytes = sizeof(Stage) + sizeof(Signals) + sizeof(Extra);
  static constexpr int kSlotBytes = kConsumerWarps * 2 * sizeof(Slot);  // they come in pairs
  static constexpr int kStages = (kBytes - kSlotBytes) / kStageBytes;
  static constexpr int kSlots = (kBytes - kStages * kStageBytes) / kSlotBytes * 2;

  using Cursor = device::RingCursor<Signals, kStages>;
  using Io = StripIo<Tier::sm90, kSlots>;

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
        held_(signals),
        tells_(device::lane_index() < tiling.sharers()),
        told_(seat.split * tiling.sharers() + (tells_ ? device::lane_index() : 0)) {}

  // The index of the next stage, once it is filled.
  __device__ int take() {
    const int index = cursor_.index();
    cursor_->filled.wait(cursor_.lap());
    cursor_.advance();
    return index;
  }

  // Lets go of the oldest stage that it holds.
  __device__ void release() {
    held_->emptied.arrive_in_block_if(tells_, told_);
    held_.advance();
  }

 private:
  B::Cursor cursor_;
  B::Cursor held_;
  bool tells_;
  int told_;
};

}  // namespace merganser::matmul::hopper
