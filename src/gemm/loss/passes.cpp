#include "gemm/loss/passes.h"

#include <algorithm>
#include <utility>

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
    : chunk_tokens(tokens_in_a_chunk(problem)), carver_(memory) {
  if (problem.kept) {
    chunk.gradient = problem.kept->gradient;
    chunk.row_scale = problem.kept->row_scale;
  }
  if (problem.scores()) reserve_for_scoring(problem);
  if (problem.multiplies_gradients()) reserve_for_gradients(problem);
}

Matrix Scratch::take_matrix(std::int64_t rows, std::int64_t columns, DType dtype) {
  const std::int64_t stride = ceil_div<std::int64_t>(columns, kVectorWidth) * kVectorWidth;
  return matrix_at(carver_.take<std::byte>(rows * stride * size_of(dtype), kAlignment), dtype,
                   stride, 1);
}

void Scratch::reserve_for_scoring(const Problem& p) {
  const std::int64_t columns = padded_classes(p.labels.classes);
  const std::int64_t patches = columns / kPatchColumns * chunk_tokens;
  chunk.totals = totals = carver_.take<Totals>(1, kAlignment);
  if (p.reduces()) losses = carver_.take<float>(p.labels.tokens, kAlignment);
  chunk.log_sums = carver_.take<float>(patches, kAlignment);
  if (p.labels.smoothing != 0) chunk.weighted_sums = carver_.take<float>(patches, kAlignment);
  chunk.target_logits = carver_.take<float>(chunk_tokens, kAlignment);
  if (p.kept || p.gradients.any()) chunk.rewrites = carver_.take<Rewrite>(chunk_tokens, kAlignment);
  if (p.gradients.any()) {
    chunk.gradient = take_matrix(chunk_tokens, columns, p.x.dtype);
    chunk.row_scale = per_token(carver_.take<float>(chunk_tokens, kAlignment));
  }
}

void Scratch::reserve_for_gradients(const Problem& p) {
  factors.of_rows = carver_.take<float>(chunk_tokens, kAlignment);
  if (!p.gradients.weight) return;
  if (p.x.dtype == DType::float16) {
    factors.largest = carver_.take<float>(1, kAlignment);
    factors.relative = carver_.take<float>(chunk_tokens, kAlignment);
  }

  // The gradient of x is written last, so until then its memory is free.
  const bool borrows = p.kept && p.gradients.x && p.width % kVectorWidth == 0;
  scaled_x = borrows ? *p.gradients.x : take_matrix(chunk_tokens, p.width, p.x.dtype);

  weight_acc = *p.gradients.weight;
  if (chunk_tokens >= p.labels.tokens || weight_acc.dtype == DType::float32) return;
  weight_acc = is_transposed(weight_acc)
                   ? transposed(take_matrix(p.width, p.labels.classes, DType::float32))
                   : take_matrix(p.labels.classes, p.width, DType::float32);
}

ChunkPlan::ChunkPlan(const Problem& problem, const Scratch& scratch, int first)
    : p_(problem),
      scratch_(scratch),
      first_(first),
      tokens_(std::min(scratch.chunk_tokens, problem.labels.tokens - first)) {}

Chunk ChunkPlan::chunk() const {
  Chunk chunk = scratch_.chunk;
  chunk.labels = p_.labels;
  chunk.labels.tokens = tokens_;
  chunk.labels.target = from_row(p_.labels.target, first_);
  chunk.losses = from_row(p_.reduces() ? per_token(scratch_.losses) : p_.loss, first_);
  return chunk;
}

Factors ChunkPlan::factors() const {
  Factors factors = scratch_.factors;
  factors.tokens = tokens_;
  factors.grad_loss = from_row(p_.grad_loss, first_);
  factors.row_scale = scratch_.chunk.row_scale;
  return factors;
}

RowScaling ChunkPlan::scaled_x() const {
  const Factors& factors = scratch_.factors;
  return {.rows = tokens_,
          .columns = p_.width,
          .from = from_row(p_.x, first_),
          .factors = per_token(factors.relative != nullptr ? factors.relative : factors.of_rows),
          .to = scratch_.scaled_x};
}

Multiplication ChunkPlan::logits() const {
  return {{.m = tokens_,
           .n = p_.labels.classes,
           .k = p_.width,
           .a = from_row(p_.x, first_),
           .b = p_.weight},
          {.out = scratch_.chunk.gradient}};
}

Multiplication ChunkPlan::grad_weight() const {
  Product product{.m = p_.labels.classes,
                  .n = p_.width,
                  .k = tokens_,
                  .a = transposed(scratch_.chunk.gradient),
                  .b = transposed(scratch_.scaled_x)};
  Fusion fusion{.affine = {.row_scale = matrix_at(scratch_.factors.largest, DType::float32, 0, 0),
                           .c = first_ == 0 ? Matrix() : scratch_.weight_acc},
                .out = end() == p_.labels.tokens ? p_.gradients.weight.value_or(Matrix())
                                                 : scratch_.weight_acc};
  // Epilogues write whole rows fastest.
  if (is_transposed(fusion.out)) {
    std::swap(product.m, product.n);
    std::swap(product.a, product.b);
    fusion.affine.c = transposed(fusion.affine.c);
    fusion.out = transposed(fusion.out);
  }
  return {product, fusion};
}

Multiplication ChunkPlan::grad_x() const {
  return {{.m = tokens_,
           .n = p_.width,
           .k = p_.labels.classes,
           .a = scratch_.chunk.gradient,
           .b = transposed(p_.weight)},
          {.affine = {.row_scale = matrix_at(scratch_.factors.of_rows, DType::float32, 1, 0)},
           .out = from_row(p_.gradients.x.value_or(Matrix()), first_)}};
}

RowScaling late_scaling(int rows, int columns, const Matrix& early, PerToken grad_loss,
                        const Matrix& final) {
  if (is_transposed(final)) return {columns, rows, transposed(early), grad_loss, transposed(final)};
  return {rows, columns, early, grad_loss, final};
}

}  // namespace merganser::matmul::loss
