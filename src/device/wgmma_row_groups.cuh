#pragma once

#include "device/wgmma.cuh"

// Operands of warpgroup products within a matrix whose every eight rows lie in one run of
// SwizzledMatrix blocks, so that one TMA load can bring eight whole rows.
namespace merganser::device::wgmma {

// Columns [depth, depth + 16) of every row.
template <int kGroups, int kBlocks>
__device__ Operand<false> columns(const SwizzledMatrix<8> (&groups)[kGroups][kBlocks],
                                  unsigned depth) {
  const unsigned offset = depth / 64 * sizeof(**groups) + depth % 64 * 2;
  return {detail::advance(detail::describe(groups, 16, sizeof(*groups), true), offset)};
}

// Rows [depth, depth + 16) of the columns from `first_column` on, which is a multiple of 64.
template <int kGroups, int kBlocks>
__device__ Operand<true> rows(const SwizzledMatrix<8> (&groups)[kGroups][kBlocks], unsigned depth,
                              unsigned first_column = 0) {
  const unsigned offset = depth / 8 * sizeof(*groups) + first_column / 64 * sizeof(**groups);
  return {
      detail::advance(detail::describe(groups, sizeof(**groups), sizeof(*groups), true), offset)};
}

}  // namespace merganser::device::wgmma
