#pragma once

#include <algorithm>
#include <cstddef>

#include "delta/convolution/problem.h"

// How the GPU's threads share the work. The rows are cut into equal *runs*, whatever sequences they
// hold, and a thread walks one run with a few channels.
namespace merganser::delta::convolution {

// As many runs as are worth starting. They also share out the states, so each sequence counts.
inline int useful_runs(const WholeSequences& problem) {
  constexpr int kShortestRun = 16;
  return std::max({ceil_div(problem.rows(), kShortestRun), problem.sequences, 1});
}

// In the backward pass, each run leaves float32 sums [kSums, D] in the workspace: the taps'
// gradients, and then the bias's.
inline constexpr int kSums = kMaxTaps + 1;

inline int most_backward_runs(const WholeSequences& problem) {
  constexpr int kChannelsThatFillAnyCard = 3 << 18;
  return std::clamp(kChannelsThatFillAnyCard / std::max(problem.channels, 1), 1,
                    useful_runs(problem));
}

inline std::size_t partial_sums_bytes(const WholeSequences& problem) {
  return sizeof(float) * most_backward_runs(problem) * kSums * problem.channels;
}

}  // namespace merganser::delta::convolution
