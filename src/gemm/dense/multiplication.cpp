#include "gemm/dense/multiplication.h"

#include <algorithm>
#include <functional>

#include "gemm/common/axes.h"

namespace merganser::matmul {
namespace {

using Axis = Multiplication::Axis;
constexpr int kMatrices = Multiplication::kMatrices;
using Tensors = std::array<const Tensor*, kMatrices>;

// Their places among the matrices.
constexpr int kB = 1;
constexpr int kBScale = 3;

// In the order of Launch::matrices.
Tensors tensors_of(const Operands& o) {
  const auto given = [](const std::optional<Tensor>& x) { return x ? &*x : nullptr; };
  return {&o.a,
          &o.b,
          given(o.a_block_scale),
          given(o.b_block_scale),
          o.beta == 0 ? nullptr : given(o.c),
          given(o.bias),
          given(o.row_scale),
          given(o.column_scale),
          given(o.pre_activation),
          given(o.activated),
          &o.out};
}

Axis axis_of(const Tensors& tensors, const Tensor& out, int from_end) {
  Axis axis{.size = size_along(out, from_end), .strides{}};
  for (int i = 0; i < kMatrices; ++i) {
    if (tensors[i] != nullptr) axis.strides[i] = stride_along(*tensors[i], from_end);
  }
  return axis;
}

// Makes one axis of two, if it can. Only M comes with a size of 1.
bool absorb(Axis& inner, const Axis& outer) {
  if (inner.size == 1) {
    if (outer.strides[kB] == 0) inner = outer;
    return outer.strides[kB] == 0;
  }
  for (int i = 0; i < kMatrices; ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.size) return false;
  }
  if (inner.size * outer.size > Product::kMaxExtent) return false;
  inner.size *= outer.size;
  return true;
}

}  // namespace

std::array<Matrix*, kMatrices> Multiplication::Launch::matrices() {
  Affine& affine = fusion.affine;
  return {&product.a,
          &product.b,
          &product.a_block_scale,
          &product.b_block_scale,
          &affine.c,
          &affine.bias,
          &affine.row_scale,
          &affine.column_scale,
          &fusion.pre_activation,
          &fusion.activated,
          &fusion.out};
}

Multiplication::Multiplication(const Operands& o)
    : first_{.product = {.n = static_cast<int>(rows_of(o.b)),
                         .k = static_cast<int>(columns_of(o.a)),
                         .batch_invariant = o.batch_invariant,
                         .tiling = o.tiling},
             .fusion = {.affine = {.alpha = static_cast<float>(o.alpha),
                                   .beta = static_cast<float>(o.beta)},
                        .activation = o.activation,
                        .gating = o.gating,
                        .gate_limit = o.gate_limit,
                        .backward = o.backward}} {
  const Tensors tensors = tensors_of(o);
  Axis rows = axis_of(tensors, o.out, kLastButOne);
  const std::int64_t rows_of_b = std::exchange(rows.strides[kB], 0);  // which lie along N, not M
  const std::int64_t rows_of_b_scale = std::exchange(rows.strides[kBScale], 0);
  const bool empty = o.out.numel() == 0;
  for (int from_end = kLastButOne + 1; from_end <= o.out.rank && !empty; ++from_end) {
    const Axis axis = axis_of(tensors, o.out, from_end);
    if (axis.size != 1 && !absorb(loops_.empty() ? rows : loops_.back(), axis))
      loops_.push_back(axis);
  }
  if (loops_.size() > 2) std::ranges::sort(loops_, std::greater(), &Axis::size);
  rows.strides[kB] = rows_of_b;
  rows.strides[kBScale] = rows_of_b_scale;
  first_.product.m = empty ? 0 : static_cast<int>(rows.size);

  const auto matrices = first_.matrices();
  const auto set_strides = [&](int place, const Axis& axis) {
    for (int i = 0; i < kMatrices; ++i) matrices[i]->stride[place] = axis.strides[i];
  };
  set_strides(kColumnAxis, axis_of(tensors, o.out, kLast));
  set_strides(kRowAxis, rows);
  if (o.a.dtype == DType::float8_e4m3fn && first_.product.k == 1) {
    // Or a single column would pass for contiguous along its rows, which float8 may not be.
    first_.product.a.stride[kColumnAxis] = first_.product.b.stride[kColumnAxis] = 1;
  }
  for (int batch = 1; batch >= 0 && !loops_.empty(); --batch) {
    set_strides(batch, loops_.front());
    first_.product.batches[batch] = static_cast<int>(loops_.front().size);
    loops_.erase(loops_.begin());
  }
  for (int i = 0; i < kMatrices; ++i) {
    if (tensors[i] == nullptr) continue;
    matrices[i]->data = tensors[i]->data;
    matrices[i]->dtype = tensors[i]->dtype;
  }
}

std::int64_t Multiplication::launches() const {
  std::int64_t count = 1;
  for (const Axis& axis : loops_) count *= axis.size;
  return count;
}

Multiplication::Launch Multiplication::launch(std::int64_t index) const {
  Launch result = first_;
  const auto matrices = result.matrices();
  for (const Axis& axis : loops_) {
    for (int i = 0; i < kMatrices; ++i) {
      Matrix& matrix = *matrices[i];
      const std::int64_t bytes = index % axis.size * axis.strides[i] * size_of(matrix.dtype);
      if (matrix) matrix.data = static_cast<std::byte*>(matrix.data) + bytes;
    }
    index /= axis.size;
  }
  return result;
}

}  // namespace merganser::matmul
