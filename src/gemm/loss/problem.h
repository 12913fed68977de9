#pragma once

#include <optional>

#include "gemm/loss/steps.h"

namespace merganser::matmul::loss {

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
