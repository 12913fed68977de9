#pragma once

#include "routing/select/order.h"
#include "routing/select/problem.h"

namespace merganser::selection {

inline constexpr int kMaxTeamThreads = 512;  // in each of its blocks
inline constexpr int kMaxTeamBlocks = 8;
inline constexpr int kStepRuns = 4;  // that a thread loads at once
inline constexpr int kStepColumns = kStepRuns * kRunLength;
inline constexpr int kSampleWidth = 4;

// How a team of blocks selects from a long row. It decides the speed, and the order of unsorted
// winners, but never who they are.
struct LongRowPlan {
  int threads;  // a power of two
  int blocks;
  KeyFormat format;
  int steps_ahead;          // of prefetching
  bool samples_neighbours;  // kSampleWidth of them, or else two elements half a row apart
  int sample_rank;          // of the sample that becomes the bar; past `threads`, there is no bar
  int capacity;             // of each warp's list; zero if the winners are too many to list
};

LongRowPlan plan_long_rows(const TopKProblem& problem, int multiprocessors, int max_blocks);

}  // namespace merganser::selection
