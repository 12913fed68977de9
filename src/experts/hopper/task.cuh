#pragma once

#include "device/mailbox.cuh"
#include "experts/hopper/division.h"

namespace merganser::experts::hopper {

using matmul::hopper::kGroupRows;
using matmul::hopper::kStepBytes;

// A block's next tile.
struct Task {
  static constexpr int kNoMore = -1;

  int group;  // or kNoMore, and then `row` is Directory::rows
  int row;
  int rows;  // how many of the tile's lie inside
  int column;
  int steps;
  // With Cut::depth, the first step takes `lead` places of zeros and then those from `first` on.
  int first;
  int lead;
  Sharing sharing;
};

// The next task is dealt once the loader has a stage for this one. Each task takes a stage, so no
// role can then be more than a ring of them behind.
template <int kStages>
using Tasks = device::Mailbox<Task, kStages + 1>;

}  // namespace merganser::experts::hopper
