#include "experts/steps.h"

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
          .fusion = fusion};
}

Multiplication Multiplication::of_weight_gradient(const Groups& groups, const Rows& rows,
                                                  const Tensor& grad_sums,
                                                  const Tensor& grad_weight) {
  return {.grouped = {.product = {.m = static_cast<int>(columns_of(grad_weight)),
                                  .n = static_cast<int>(rows_of(grad_weight)),
                                  .k = groups.rows,
                                  .a = matrix_of(transposed(rows.matrix)),
                                  .b = matrix_of(transposed(grad_sums))},
                      .cut = GroupedProduct::Cut::depth,
                      .groups = groups,
                      .row_indices = rows.indices,
                      .source_rows = static_cast<int>(rows_of(rows.matrix))},
          .fusion = {.out = matrix_of(transposed(grad_weight))}};
}

}  // namespace merganser::experts
