#include "gemm/loss/passes.h"

#include <algorithm>
#include <utility>

namespace merganser::matmul::loss {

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
                           .c = first_ == 0 ? Matrix() : scratch_.weight_sums},
                .out = end() == p_.labels.tokens ? p_.gradients.weight.value_or(Matrix())
                                                 : scratch_.weight_sums};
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
