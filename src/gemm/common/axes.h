#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "merganser/tensor.h"

// Tensors as stacks of matrices. Axes are counted from the end, as broadcasting aligns them.
namespace merganser::matmul {

inline constexpr int kLast = 1;
inline constexpr int kLastButOne = 2;

inline std::int64_t size_along(const Tensor& tensor, int from_end) {
  return from_end > tensor.rank ? 1 : tensor.shape[tensor.rank - from_end];
}

// Zero wherever the tensor would broadcast.
inline std::int64_t stride_along(const Tensor& tensor, int from_end) {
  return size_along(tensor, from_end) == 1 ? 0 : tensor.strides[tensor.rank - from_end];
}

inline std::int64_t rows_of(const Tensor& tensor) { return size_along(tensor, kLastButOne); }
inline std::int64_t columns_of(const Tensor& tensor) { return size_along(tensor, kLast); }

inline std::span<const std::int64_t> shape_of(const Tensor& tensor) {
  return std::span(tensor.shape).first(tensor.rank);
}

inline Tensor transposed(Tensor tensor, bool wanted = true) {
  if (wanted) {
    std::swap(tensor.shape[tensor.rank - 1], tensor.shape[tensor.rank - 2]);
    std::swap(tensor.strides[tensor.rank - 1], tensor.strides[tensor.rank - 2]);
  }
  return tensor;
}

// [..., M] as [..., M, 1].
inline std::optional<Tensor> as_column(std::optional<Tensor> tensor) {
  if (tensor) tensor->shape[tensor->rank++] = 1;
  return tensor;
}

}  // namespace merganser::matmul
