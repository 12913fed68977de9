#pragma once

#include <cstddef>

#include "gemm/loss/terms.h"

namespace merganser::matmul::loss {

inline Matrix matrix_at(void* data, DType dtype, std::int64_t row_stride,
                        std::int64_t column_stride) {
  Matrix matrix;
  matrix.data = data;
  matrix.dtype = dtype;
  matrix.stride[kRowAxis] = row_stride;
  matrix.stride[kColumnAxis] = column_stride;
  return matrix;
}

inline Matrix transposed(const Matrix& m) {
  return matrix_at(m.data, m.dtype, m.stride[kColumnAxis], m.stride[kRowAxis]);
}

// Whether a [V, D] matrix is the transpose of one with contiguous rows.
inline bool is_transposed(const Matrix& m) {
  return m.stride[kRowAxis] == 1 && m.stride[kColumnAxis] != 1;
}

inline PerToken per_token(float* values) {
  PerToken view;
  view.data = values;
  view.stride[0] = 1;
  return view;
}

// A Matrix or a PerToken without its first rows. One that is absent stays so.
template <int kRank>
View<kRank> from_row(View<kRank> view, std::int64_t row) {
  const std::int64_t row_bytes = view.stride[kRank == 1 ? 0 : kRowAxis] * size_of(view.dtype);
  if (view) view.data = static_cast<std::byte*>(view.data) + row * row_bytes;
  return view;
}

}  // namespace merganser::matmul::loss
