#pragma once

#include <cstddef>

#include "rowwise/norm/problem.h"

// In a norm's backward pass, each block or cluster (a group) takes every n-th row and sums the
// weights' gradients over those. A second kernel adds the groups' sums up in a fixed order.
namespace merganser::rowwise {

// Each group's sums, as [group, 1, column] in float32.
struct PartialSums {
  Rows weight, bias;
  int groups;
};

std::size_t partial_sums_bytes(const NormBackwardProblem& problem);

// `resident` groups fit the card at once.
PartialSums plan_partial_sums(const NormBackwardProblem& problem, const Teams& teams, int resident,
                              void* workspace);

// Adds up the groups' sums for a gradient of `rows` rows.
void launch_weight_sum(const Rows& partials, int groups, const Rows& gradient, int rows,
                       int columns, const Context& context);

}  // namespace merganser::rowwise
