#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged/schedule.h"
#include "device/pipeline.cuh"
#include "device/shared_tile.cuh"

// What the roles of the Hopper kernel share. See docs/paged-attention.md.
namespace merganser::attention::paged::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kGroups = 2;  // of consumer warps
inline constexpr int kRows = kGroups * kGroupRows;
inline constexpr int kThreads = (1 + kGroups) * kGroupThreads;

struct Parameters {
  Problem problem;
  Plan plan;
  int slots;  // of the ring
  bool float8;
};

struct Task {
  Piece piece;
  int steps;  // 0 once there are no more. A piece without keys takes one step through zeros.
  device::Handover<> planned;
};

// No role is ever so many tasks ahead of another, for each task takes two slots of the ring and the
// queries' buffers.
inline constexpr int kTasks = 16;
using TaskCursor = device::RingCursor<Task, kTasks>;

struct Signal {
  device::Handover<> filled;
  device::Handover<> emptied;
};

// A place in the ring, whose length depends on the cache's dtype.
struct Slot {
  int index = 0;
  device::Lap lap;

  __device__ void advance(int slots) {
    if (++index == slots) *this = {0, lap.next()};
  }
};

// Heads may be smaller than kSize, and are padded with zeros.
template <int kSize>
struct Block {
  static constexpr int kKeys = kSize <= 128 ? 128 : 64;  // of a step
  static constexpr int kBoxes = kSize / 64;

  using Queries = device::SwizzledMatrix<kRows>[kBoxes];
  using Matrix = device::SwizzledMatrix<kKeys>[kBoxes];  // a step's keys, or its values

  static constexpr int kSlots = ((224 << 10) - sizeof(Queries)) / sizeof(Matrix);
  // The slots that float8 matrices arrive in, two to each, leave the ring so many.
  static constexpr int kFloat8Slots = std::max(kSlots / 2 + 1, 4);
  static constexpr int kArrivals = std::min(2 * (kSlots - kFloat8Slots), 6);

  struct alignas(1024) Shared {
    Queries queries;
    Matrix ring[kSlots];
    Signal query_signals[kGroups];
    Signal signals[kSlots];
    Task tasks[kTasks];
    Walk walk;
  };
};

}  // namespace merganser::attention::paged::hopper
