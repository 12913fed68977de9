#pragma once

#include <math_constants.h>

#include "delta/common/ragged.h"

namespace merganser::delta {

// All threads of a block call it before they start on some heads or channels of a packed row. They
// take the row's share of the unused tokens, where fill(token, value) stores a thread's outputs.
// False if the row is then not to be run.
template <typename Dense>
__device__ bool begin_row(const Ragged<Dense>& problem, int row, Interval part, const auto& fill) {
  const Packing& packing = problem.packing;
  const bool exists = row < packing.rows;
  const int length = exists ? packing.span(row).length : 0;
  const bool bad = __syncthreads_or(packing.has_bad_boundary(threadIdx.x, blockDim.x)) != 0;
  packing.fill_unused(bad, row, max(packing.rows, 1),
                      [&](int token, bool is_nan) { fill(token, is_nan ? CUDART_NAN_F : 0.0F); });
  if (length == 0) return false;
  if (!bad && length <= problem.slots.tokens) [[likely]]
    return true;
  // Padding touches no slot, and so may have any length.
  if (problem.slots.source(row) == kNoSlot) return !bad;
  problem.poison(row, part, whole_block());
  return false;
}

}  // namespace merganser::delta
