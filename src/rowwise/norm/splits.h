#pragma once

#include <cstddef>

#include "rowwise/norm/problem.h"

// A norm's weight gradients are a deterministic split-K over rows: each block or cluster (a split)
// accumulates every n-th row, and a second kernel adds the partial sums in a fixed order.
namespace merganser::rowwise {

// Each split's sums, as [split, 1, column] in float32.
struct PartialSums {
  Rows weight, bias;
  int splits;
};

std::size_t partial_sums_bytes(const NormBackwardProblem& problem);

// `resident` blocks or clusters fit the card at once.
PartialSums plan_partial_sums(const NormBackwardProblem& problem, const RowConfig& config,
                              int resident, void* workspace);

// Adds up the partial sums for a gradient of `rows` rows.
void launch_weight_sum(const Rows& partials, int splits, const Rows& gradient, int rows,
                       int columns, const Context& context);

}  // namespace merganser::rowwise
