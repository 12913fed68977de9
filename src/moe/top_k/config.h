#pragma once

#include "moe/top_k/key.h"
#include "moe/top_k/problem.h"

namespace merganser::topk {

inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr int kStepLoads = 4;  // that a thread loads at once
inline constexpr int kStepColumns = kStepLoads * kLoadWidth;
inline constexpr int kSampleWidth = 4;

// How a block or a cluster selects from a long row. It decides the speed, and the order of an
// unsorted result, but never which elements are selected.
struct LongRowConfig {
  int threads;  // a power of two
  int blocks;
  KeyFormat format;
  int steps_ahead;          // of prefetching
  bool samples_neighbours;  // kSampleWidth of them, or else two elements half a row apart
  int sample_rank;  // of the sample that becomes the threshold; past `threads`, there is none
  int capacity;     // of each warp's list; zero if k is too large to list
};

LongRowConfig choose_config(const TopKProblem& problem, int multiprocessors, int max_blocks);

}  // namespace merganser::topk
