#pragma once

#include "core/row_index.h"
#include "gemm/grouped/problem.h"

namespace merganser::matmul::grouped {

// A grouped product's outputs, for the rows that are filled and not multiplied.
class OutputRows {
 public:
  OutputRows(const GroupedProduct& grouped, const Fusion& fusion)
      : outputs_{{fusion.out, grouped.product.n / (fusion.gating ? 2 : 1)},
                 {fusion.pre_activation, grouped.product.n}} {}

  // By one warp. `group` counts only with ragged K.
  __device__ void fill(int group, std::int64_t row, std::uint32_t bits) const {
#pragma unroll 1
    for (const Output& output : outputs_) {
      if (output.matrix) fill_row(output, group, row, bits);
    }
  }

 private:
  struct Output {
    Matrix matrix;
    int columns;
  };

  __device__ static void fill_row(const Output& output, int group, std::int64_t row,
                                  std::uint32_t bits) {
    const auto& [matrix, columns] = output;
    const int size = matrix.dtype == DType::float32 ? 4 : 2;
    char* const start = static_cast<char*>(matrix.data) + matrix.offset(0, group, row) * size;
    const std::int64_t bytes = std::int64_t{columns} * size;
    const std::int64_t in_vectors = matrix.rows_aligned(16) ? bytes / 16 * 16 : 0;
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
#pragma unroll 1
    for (std::int64_t byte = 16 * lane; byte < in_vectors; byte += 16 * kWarpSize)
      *reinterpret_cast<uint4*>(start + byte) = {bits, bits, bits, bits};
#pragma unroll 1
    for (std::int64_t byte = in_vectors + 2 * lane; byte < bytes; byte += 2 * kWarpSize) {
      *reinterpret_cast<std::uint16_t*>(start + (byte & -size) * matrix.stride[kColumnAxis] +
                                        (byte & (size - 1))) = bits;
    }
  }

  Output outputs_[2];
};

// The rows that no tile writes. Those past the last group are zeros. Bad sizes give no tiles, and
// then every row is NaN.
class TailRows {
 public:
  TailRows(const GroupedProduct& grouped, const Fusion& fusion)
      : outputs_(grouped, fusion),
        grouped_rows_(grouped.groups.rows),
        rows_(grouped.product.m),
        matrices_(grouped.ragged_k ? grouped.groups.count : 1),
        clears_(grouped.clears_tail_rows && !grouped.ragged_k) {}

  // By each of so many warps, given GroupScan::rows.
  __device__ void fill(int end_of_groups, int warp, int warps) const {
    const bool bad = end_of_groups > grouped_rows_;
    if (!bad && !clears_) return;
#pragma unroll 1
    for (int matrix = 0; matrix < matrices_; ++matrix) {
#pragma unroll 1
      for (std::int64_t row = std::int64_t{bad ? 0 : end_of_groups} + warp; row < rows_;
           row += warps)
        outputs_.fill(matrix, row, bad ? kNanBits : 0);
    }
  }

 private:
  OutputRows outputs_;
  int grouped_rows_;
  int rows_;  // of each matrix
  int matrices_;
  bool clears_;
};

}  // namespace merganser::matmul::grouped
