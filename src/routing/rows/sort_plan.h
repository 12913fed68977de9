#pragma once

#include <cstddef>

#include "routing/rows/problem.h"

// The GPU's stable counting sort. Keys lie in [0, limit], where `limit` stands for every entry that
// names nothing, and so those sort last.
namespace merganser::routing {

inline constexpr int kMaxSortWarps = 16;

// One pass. Each warp takes a run of neighbouring slots, and has a counter for each bin.
struct SortShape {
  int slots, bins;
  int blocks, warps, run;

  SortShape(int slots, int bins);

  // Blocks learn each other's counts from a launch before theirs. A lone block needs none.
  [[nodiscard]] std::size_t shared_counts() const { return blocks > 1 ? blocks * bins : 0; }
};

// Sorts slots by the row that they name, a digit at a time from the lowest.
struct GroupingPlan {
  int passes, digit_bits;
  SortShape shape;

  explicit GroupingPlan(const ScatterProblem& problem);
};

// Row r is named by slots[starts[r]] ... slots[starts[r + 1] - 1], which rise.
struct Groups {
  const int* starts = nullptr;
  const int* slots = nullptr;
};

// The result lies in the workspace.
Groups group_on_gpu(const ScatterProblem& problem, const Context& context);

}  // namespace merganser::routing
