#pragma once

#include <cstddef>

#include "gemm/loss/problem.h"
#include "gemm/loss/views.h"

namespace merganser::matmul::loss {

// How a pass divides its tokens and its workspace. Parts that it does not need are null, and with
// no memory all are, which still gives their strides and the size.
class Scratch {
 public:
  Scratch(const Problem& problem, void* memory);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  int chunk_tokens;
  Totals* totals = nullptr;
  float* losses = nullptr;  // of all tokens, for a reduction
  Chunk chunk{};            // without its labels and losses
  Factors factors{};        // only what find_factors writes
  Matrix scaled_x{};
  Matrix weight_sums{};  // between chunks, in float32

 private:
  template <typename T>
  T* take(std::int64_t count);
  Matrix take_matrix(std::int64_t rows, std::int64_t columns, DType dtype);
  void reserve_for_scoring(const Problem& p);
  void reserve_for_gradients(const Problem& p);

  std::byte* memory_;
  std::size_t bytes_ = 0;
};

}  // namespace merganser::matmul::loss
