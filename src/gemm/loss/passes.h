#pragma once

#include <cstddef>
#include <memory>

#include "core/workspace.h"
#include "gemm/loss/problem.h"

// The order of the steps, which is the same on every tier. See docs/linear-cross-entropy.md.
// It is a loop and no StepPlan, which would hold steps for each of any number of chunks, and whose
// padded rows would grow a released call's workspace.
namespace merganser::matmul::loss {

// How a pass divides its tokens and its workspace. Parts that it does not need are null, and with
// no memory all are, which still gives their strides and the size.
class Scratch {
 public:
  Scratch(const Problem& problem, void* memory);

  [[nodiscard]] std::size_t bytes() const { return carver_.size(); }

  int chunk_tokens;
  Totals* totals = nullptr;
  float* losses = nullptr;  // of all tokens, for a reduction
  Chunk chunk{};            // without its labels and losses
  Factors factors{};        // only what find_factors writes
  Matrix scaled_x{};
  Matrix weight_acc{};  // between chunks, in float32

 private:
  Matrix take_matrix(std::int64_t rows, std::int64_t columns, DType dtype);
  void reserve_for_scoring(const Problem& p);
  void reserve_for_gradients(const Problem& p);

  WorkspaceCarver carver_;
};

struct Multiplication {
  Product product;
  Fusion fusion;
};

// The operands of a pass, cut down to the chunk that starts at token `first`.
class ChunkPlan {
 public:
  ChunkPlan(const Problem& problem, const Scratch& scratch, int first);

  [[nodiscard]] int end() const { return first_ + tokens_; }

  [[nodiscard]] Chunk chunk() const;
  [[nodiscard]] Factors factors() const;
  [[nodiscard]] RowScaling scaled_x() const;

  [[nodiscard]] Multiplication logits() const;       // x W^T
  [[nodiscard]] Multiplication grad_weight() const;  // (+)= G^T (factors x)
  [[nodiscard]] Multiplication grad_x() const;       // factors (G W)

 private:
  const Problem& p_;
  const Scratch& scratch_;
  int first_;
  int tokens_;
};

// From an early gradient to the final one.
RowScaling late_scaling(int rows, int columns, const Matrix& early, PerToken grad_loss,
                        const Matrix& final);

template <Tier kTier>
void run_chunks(const Problem& p, const Scratch& scratch, const Context& context, auto where) {
  const auto carry_out = [&](const Multiplication& m) {
    multiply<kTier>(m.product, m.fusion, context);
  };
  if (p.scores()) find_totals(p.labels, scratch.totals, where);
  // With no tokens there is one empty chunk, which clears the weight's gradient.
  int first = 0;
  do {
    const ChunkPlan plan(p, scratch, first);
    if (p.scores()) score<kTier>(plan.logits().product, plan.chunk(), context);
    if (p.gradients.any()) find_factors(plan.factors(), where);
    if (p.gradients.weight) {
      scale_rows(plan.scaled_x(), where);
      carry_out(plan.grad_weight());
    }
    if (p.gradients.x) carry_out(plan.grad_x());
    first = plan.end();
  } while (first < p.labels.tokens);
  if (p.reduces())
    sum_losses(scratch.losses, p.labels.tokens, scratch.totals, p.loss.at<float>(), where);
}

template <Tier kTier>
void run_pass(const Problem& p, void* memory, const Context& context, auto where) {
  if (!p.early.any()) return run_chunks<kTier>(p, Scratch(p, memory), context, where);
  const auto finish = [&](int rows, const auto& early, const auto& final) {
    if (final) scale_rows(late_scaling(rows, p.width, *early, p.grad_loss, *final), where);
  };
  finish(p.labels.tokens, p.early.x, p.gradients.x);
  finish(p.labels.classes, p.early.weight, p.gradients.weight);
}

template <Tier kTier>
void Problem::run(const Context& context) const {
  if constexpr (kTier == Tier::cpu) {
    const auto memory =
        std::make_unique_for_overwrite<std::byte[]>(Scratch(*this, nullptr).bytes());
    run_pass<kTier>(*this, memory.get(), context, OnCpu{});
  } else if constexpr (kTier != Tier::sm100) {
    run_pass<kTier>(*this, context.workspace, context, OnGpu{context});
  }
}

template <Tier kTier>
Refusal Problem::refusal() const {
  if constexpr (kTier == Tier::sm100) {
    return "has no epilogue for a loss";
  } else {
    // Later chunks have the strides and the alignment of the first.
    const Scratch scratch(*this, nullptr);
    const ChunkPlan plan(*this, scratch, 0);
    const auto refusal_of = [](const Multiplication& m) {
      return matmul::refusal<kTier>(m.product, m.fusion);
    };
    Refusal refusal = refusal_of(plan.logits());
    if (!multiplies_gradients()) return refusal;
    if (!refusal && gradients.weight) refusal = refusal_of(plan.grad_weight());
    if (!refusal && gradients.x) refusal = refusal_of(plan.grad_x());
    return refusal;
  }
}

}  // namespace merganser::matmul::loss
