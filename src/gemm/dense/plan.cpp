#include "gemm/dense/plan.h"

namespace merganser::matmul {

Tensor Plan::scratch(const Shape& shape, DType dtype) {
  // Whole cache lines serve TMA best, where the padding is small beside a row.
  constexpr std::int64_t kLineBytes = 128;
  const auto rounded_up = [](std::int64_t bytes, std::int64_t unit) {
    return ceil_div(bytes, unit) * unit;
  };
  Shape padded = shape;
  std::int64_t& columns = padded.sizes[shape.rank - 1];
  const std::int64_t row_bytes = columns * size_of(dtype);
  columns = rounded_up(row_bytes, row_bytes > 8 * kLineBytes ? kLineBytes : 16) / size_of(dtype);

  void* const data = workspace_ != nullptr ? workspace_ + workspace_size_ : nullptr;
  Tensor tensor(data, dtype, {}, padded.span());
  workspace_size_ += rounded_up(tensor.numel() * size_of(dtype), kLineBytes);
  tensor.shape = shape.sizes;
  return tensor;
}

}  // namespace merganser::matmul
