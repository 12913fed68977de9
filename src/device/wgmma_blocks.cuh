#pragma once

#include "device/wgmma.cuh"

// Operands of warpgroup products within a matrix that lies in shared memory as neighbouring
// SwizzledMatrix blocks, each with 64 of its columns.
namespace merganser::device::wgmma {

// Columns [depth, depth + 16) of the rows from `first_row` on, which is a multiple of 8.
template <int kRows>
__device__ Operand<false> columns(const SwizzledMatrix<kRows>* blocks, unsigned depth,
                                  unsigned first_row = 0) {
  const unsigned offset = depth / 64 * sizeof(*blocks) + first_row * 128 + depth % 64 * 2;
  return {detail::advance(detail::describe(blocks, 16, 1024, true), offset)};
}

// Rows [depth, depth + 16) of the columns from `first_column` on, which is a multiple of 64.
template <int kRows>
__device__ Operand<true> rows(const SwizzledMatrix<kRows>* blocks, unsigned depth,
                              unsigned first_column = 0) {
  const unsigned offset = first_column / 64 * sizeof(*blocks) + depth * 128;
  return {detail::advance(detail::describe(blocks, sizeof(*blocks), 1024, true), offset)};
}

}  // namespace merganser::device::wgmma
