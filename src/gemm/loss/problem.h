#pragma once

#include <cstddef>
#include <optional>

#include "gemm/loss/steps.h"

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

struct Gradients {
  std::optional<Matrix> x{};       // [T, D]
  std::optional<Matrix> weight{};  // [V, D]

  [[nodiscard]] bool any() const { return x || weight; }
};

// The logits' gradient for all tokens, as in Chunk.
struct Kept {
  Matrix gradient;
  PerToken row_scale;
};

// A forward or a backward pass. What it does follows from the operands that it has. Their addresses
// say nothing, for they are null while a framework traces.
struct Problem {
  Labels labels;
  int width;      // D
  Matrix x;       // [T, D]
  Matrix weight;  // [V, D]
  std::optional<std::int64_t> chunk_size;

  bool backward = false;
  PerToken loss{};       // forward only
  PerToken grad_loss{};  // backward only
  std::optional<Kept> kept{};
  Gradients gradients{};  // what it writes: in a forward pass, the early ones
  Gradients early{};      // backward only

  [[nodiscard]] bool scores() const {
    return !backward || (gradients.any() && !kept && !early.any());
  }
  [[nodiscard]] bool multiplies_gradients() const { return gradients.any() && !early.any(); }
  [[nodiscard]] bool reduces() const { return !backward && labels.reduction != Reduction::none; }

  // See passes.h.
  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const;
  template <Tier kTier>
  void run(const Context& context) const;
};

}  // namespace merganser::matmul::loss
