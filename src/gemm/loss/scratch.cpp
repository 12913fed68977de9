#include "gemm/loss/scratch.h"

#include <algorithm>

namespace merganser::matmul::loss {
namespace {

// Each further chunk reads and writes the weight's gradient once more, so chunks are large.
constexpr std::int64_t kChunkBytes = std::int64_t{1} << 30;
constexpr std::int64_t kTileRows = 128;
// A row that starts on a line of the cache loads fastest.
constexpr std::size_t kAlignment = 128;

// Chunks of whole tiles, and as even as that allows.
int tokens_in_a_chunk(const Problem& p) {
  const std::int64_t tokens = std::max(p.labels.tokens, 1);
  if (p.kept) return static_cast<int>(tokens);
  const std::int64_t row_bytes =
      padded_classes(std::max(p.labels.classes, p.width)) * size_of(p.x.dtype);
  std::int64_t most =
      std::clamp<std::int64_t>(kChunkBytes / row_bytes, 1, p.chunk_size.value_or(tokens));
  if (most >= tokens) return static_cast<int>(tokens);
  if (most > kTileRows) most -= most % kTileRows;
  const std::int64_t even = ceil_div(tokens, ceil_div(tokens, most));
  return static_cast<int>(std::min(ceil_div(even, kTileRows) * kTileRows, most));
}

}  // namespace

Scratch::Scratch(const Problem& problem, void* memory)
    : chunk_tokens(tokens_in_a_chunk(problem)), memory_(static_cast<std::byte*>(memory)) {
  if (problem.kept) {
    chunk.gradient = problem.kept->gradient;
    chunk.row_scale = problem.kept->row_scale;
  }
  if (problem.scores()) reserve_for_scoring(problem);
  if (problem.multiplies_gradients()) reserve_for_gradients(problem);
}

template <typename T>
T* Scratch::take(std::int64_t count) {
  const std::size_t start = bytes_;
  bytes_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
  return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + start);
}

Matrix Scratch::take_matrix(std::int64_t rows, std::int64_t columns, DType dtype) {
  const std::int64_t stride = ceil_div<std::int64_t>(columns, kVectorWidth) * kVectorWidth;
  return matrix_at(take<std::byte>(rows * stride * size_of(dtype)), dtype, stride, 1);
}

void Scratch::reserve_for_scoring(const Problem& p) {
  const std::int64_t columns = padded_classes(p.labels.classes);
  const std::int64_t patches = columns / kPatchColumns * chunk_tokens;
  chunk.totals = totals = take<Totals>(1);
  if (p.reduces()) losses = take<float>(p.labels.tokens);
  chunk.log_sums = take<float>(patches);
  if (p.labels.smoothing != 0) chunk.weighted_sums = take<float>(patches);
  chunk.target_logits = take<float>(chunk_tokens);
  if (p.kept || p.gradients.any()) chunk.rewrites = take<Rewrite>(chunk_tokens);
  if (p.gradients.any()) {
    chunk.gradient = take_matrix(chunk_tokens, columns, p.x.dtype);
    chunk.row_scale = per_token(take<float>(chunk_tokens));
  }
}

void Scratch::reserve_for_gradients(const Problem& p) {
  factors.of_rows = take<float>(chunk_tokens);
  if (!p.gradients.weight) return;
  if (p.x.dtype == DType::float16) {
    factors.largest = take<float>(1);
    factors.relative = take<float>(chunk_tokens);
  }

  // The gradient of x is written last, so until then its memory is free.
  const bool borrows = p.kept && p.gradients.x && p.width % kVectorWidth == 0;
  scaled_x = borrows ? *p.gradients.x : take_matrix(chunk_tokens, p.width, p.x.dtype);

  weight_sums = *p.gradients.weight;
  if (chunk_tokens >= p.labels.tokens || weight_sums.dtype == DType::float32) return;
  weight_sums = is_transposed(weight_sums)
                    ? transposed(take_matrix(p.width, p.labels.classes, DType::float32))
                    : take_matrix(p.labels.classes, p.width, DType::float32);
}

}  // namespace merganser::matmul::loss
