#include "experts/steps.h"

#include "gemm/hopper/tilings.h"

namespace merganser::experts {

using matmul::columns_of;
using matmul::rows_of;
using matmul::transposed;

matmul::Matrix matrix_of(const std::optional<Tensor>& tensor) {
  matmul::Matrix matrix;
  if (!tensor) return matrix;
  matrix.data = tensor->data;
  matrix.dtype = tensor->dtype;
  matrix.stride[kGroupAxis] = matmul::stride_along(*tensor, matmul::kLastButOne + 1);
  matrix.stride[matmul::kRowAxis] = matmul::stride_along(*tensor, matmul::kLastButOne);
  matrix.stride[matmul::kColumnAxis] = matmul::stride_along(*tensor, matmul::kLast);
  return matrix;
}

std::array<View<2>, 2> gates_and_ups(const Tensor& matrix, std::optional<GateLayout> layout) {
  View<2> gates(matrix);
  if (!gates || !layout) return {gates, {}};
  const bool interleaved = layout == GateLayout::interleaved;
  const std::int64_t to_ups = gates.offset(0, interleaved ? 1 : matrix.shape[1] / 2);
  if (interleaved) gates.stride[1] *= 2;
  View<2> ups = gates;
  ups.data = static_cast<std::byte*>(ups.data) + to_ups * size_of(ups.dtype);
  return {gates, ups};
}

Multiplication Multiplication::of_rows(const Groups& groups, const Rows& rows, const Tensor& weight,
                                       const matmul::Fusion& fusion) {
  return {.grouped = {.product = fusion.arrange({.m = groups.rows,
                                                 .n = static_cast<int>(rows_of(weight)),
                                                 .k = static_cast<int>(columns_of(weight)),
                                                 .a = matrix_of(rows.matrix),
                                                 .b = matrix_of(weight)}),
                      .cut = GroupedProduct::Cut::rows,
                      .groups = groups,
                      .row_indices = rows.indices,
                      .source_rows = static_cast<int>(rows_of(rows.matrix))},
          .fusion = fusion,
          .unchecked_indices = rows.in_range ? View<1>() : rows.indices};
}

Multiplication Multiplication::of_depth(const Groups& groups, const Rows& left, const Rows& right,
                                        const Tensor& out) {
  // Kernels write fastest along a row, so an output that lies by columns is made transposed.
  const bool flips = matmul::stride_along(out, matmul::kLastButOne) == 1 &&
                     matmul::stride_along(out, matmul::kLast) != 1;
  const Rows& a = flips ? right : left;
  const Rows& b = flips ? left : right;
  const Rows& gathered = b.indices ? b : a;
  return {.grouped = {.product = {.m = static_cast<int>(columns_of(a.matrix)),
                                  .n = static_cast<int>(columns_of(b.matrix)),
                                  .k = groups.rows,
                                  .a = matrix_of(transposed(a.matrix)),
                                  .b = matrix_of(transposed(b.matrix))},
                      .cut = GroupedProduct::Cut::depth,
                      .groups = groups,
                      .row_indices = gathered.indices,
                      .source_rows = static_cast<int>(rows_of(gathered.matrix)),
                      .gathers_b = static_cast<bool>(b.indices)},
          .fusion = {.out = matrix_of(transposed(out, flips))},
          .unchecked_indices = gathered.in_range ? View<1>() : gathered.indices};
}

Multiplication& Multiplication::leaving_spare_rows(bool leaves) {
  grouped.clears_spare_rows = !leaves;
  return *this;
}

Multiplication& Multiplication::scaled(const Tensor& row_scales, const Tensor& weight_scales) {
  // If either is empty, so is every sum. With no depth, a kernel then reads neither.
  if (row_scales.numel() == 0 || weight_scales.numel() == 0) {
    grouped.product.k = 0;
    grouped.row_indices = {};
    return *this;
  }
  grouped.product.a_block_scale = matrix_of(row_scales);
  grouped.product.b_block_scale = matrix_of(weight_scales);
  return *this;
}

Multiplication& Multiplication::tiled(const Check& check, std::optional<std::string_view> tiling) {
  if (tiling) grouped.product.tiling = matmul::hopper::parse_tiling(check, *tiling);
  return *this;
}

}  // namespace merganser::experts
