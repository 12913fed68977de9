#include "gemm/grouped/plan.h"

#include "gemm/mainloop/sm90/config.h"

namespace merganser::matmul::grouped {

Matrix matrix_of(const std::optional<Tensor>& tensor) {
  Matrix matrix;
  if (!tensor) return matrix;
  matrix.data = tensor->data;
  matrix.dtype = tensor->dtype;
  matrix.stride[kGroupAxis] = stride_along(*tensor, kLastButOne + 1);
  matrix.stride[kRowAxis] = stride_along(*tensor, kLastButOne);
  matrix.stride[kColumnAxis] = stride_along(*tensor, kLast);
  return matrix;
}

Matrix bias_of(const std::optional<Tensor>& tensor) {
  Matrix bias = matrix_of(tensor);
  std::swap(bias.stride[kGroupAxis], bias.stride[kRowAxis]);
  return bias;
}

Multiplication Multiplication::ragged_m(const Groups& groups, const Rows& rows,
                                        const Tensor& weight, const Fusion& fusion) {
  return {.grouped = {.product = fusion.arrange({.m = groups.rows,
                                                 .n = static_cast<int>(rows_of(weight)),
                                                 .k = static_cast<int>(columns_of(weight)),
                                                 .a = matrix_of(rows.matrix),
                                                 .b = matrix_of(weight)}),
                      .groups = groups,
                      .row_indices = rows.indices,
                      .source_rows = static_cast<int>(rows_of(rows.matrix))},
          .fusion = fusion,
          .unchecked_indices = rows.in_range ? View<1>() : rows.indices};
}

Multiplication Multiplication::ragged_k(const Groups& groups, const Rows& left, const Rows& right,
                                        const Tensor& out) {
  // Kernels write fastest along a row, so an output that lies by columns is made transposed.
  const bool flips = stride_along(out, kLastButOne) == 1 && stride_along(out, kLast) != 1;
  const Rows& a = flips ? right : left;
  const Rows& b = flips ? left : right;
  const Rows& gathered = b.indices ? b : a;
  return {.grouped = {.product = {.m = static_cast<int>(columns_of(a.matrix)),
                                  .n = static_cast<int>(columns_of(b.matrix)),
                                  .k = groups.rows,
                                  .a = matrix_of(transposed(a.matrix)),
                                  .b = matrix_of(transposed(b.matrix))},
                      .ragged_k = true,
                      .groups = groups,
                      .row_indices = gathered.indices,
                      .source_rows = static_cast<int>(rows_of(gathered.matrix)),
                      .gathers_b = static_cast<bool>(b.indices)},
          .fusion = {.out = matrix_of(transposed(out, flips))},
          .unchecked_indices = gathered.in_range ? View<1>() : gathered.indices};
}

Multiplication& Multiplication::leaving_tail_rows(bool leaves) {
  grouped.clears_tail_rows = !leaves;
  return *this;
}

Multiplication& Multiplication::scaled(const Tensor& row_scales, const Tensor& weight_scales) {
  // If either is empty, so is the product. With K = 0, a kernel then reads neither.
  if (row_scales.numel() == 0 || weight_scales.numel() == 0) {
    grouped.product.k = 0;
    grouped.row_indices = {};
    return *this;
  }
  grouped.product.a_block_scale = matrix_of(row_scales);
  grouped.product.b_block_scale = matrix_of(weight_scales);
  return *this;
}

Multiplication& Multiplication::tiled(const Check& check, std::optional<std::string_view> tiling,
                                      std::string_view name) {
  grouped.product.tiling = matmul::sm90::parse_tiling(check, tiling, name);
  return *this;
}

}  // namespace merganser::matmul::grouped
