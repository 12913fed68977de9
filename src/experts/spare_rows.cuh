#pragma once

#include "experts/grouped.h"

namespace merganser::experts {

// The outputs' rows past the last group.
class SpareRows {
 public:
  SpareRows(const GroupedProduct& grouped, const matmul::Fusion& fusion)
      : end_(grouped.clears_spare_rows && grouped.cut == GroupedProduct::Cut::rows
                 ? grouped.product.m
                 : 0),
        outputs_{{fusion.out, grouped.product.n / (fusion.gating ? 2 : 1)},
                 {fusion.pre_activation, grouped.product.n}} {}

  // By each of so many warps.
  __device__ void clear(int first, int warp, int warps) const {
#pragma unroll 1
    for (std::int64_t row = std::int64_t{first} + warp; row < end_; row += warps) {
#pragma unroll 1
      for (const Output& output : outputs_) {
        if (output.matrix) clear_row(output, row);
      }
    }
  }

 private:
  struct Output {
    matmul::Matrix matrix;
    int columns;
  };

  __device__ static void clear_row(const Output& output, std::int64_t row) {
    const auto& [matrix, columns] = output;
    const int size = matrix.dtype == DType::float32 ? 4 : 2;
    char* const start = static_cast<char*>(matrix.data) + matrix.offset(0, 0, row) * size;
    const std::int64_t bytes = std::int64_t{columns} * size;
    const std::int64_t in_pieces = matrix.rows_aligned(16) ? bytes / 16 * 16 : 0;
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
#pragma unroll 1
    for (std::int64_t byte = 16 * lane; byte < in_pieces; byte += 16 * kWarpSize)
      *reinterpret_cast<uint4*>(start + byte) = {};
#pragma unroll 1
    for (std::int64_t byte = in_pieces + 2 * lane; byte < bytes; byte += 2 * kWarpSize) {
      *reinterpret_cast<std::uint16_t*>(
          start + (byte & -size) * matrix.stride[matmul::kColumnAxis] + (byte & (size - 1))) = 0;
    }
  }

  int end_;
  Output outputs_[2];
};

}  // namespace merganser::experts
