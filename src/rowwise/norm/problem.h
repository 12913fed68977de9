#pragma once

#include <concepts>
#include <cstddef>

#include "core/variant.h"
#include "merganser/rowwise.h"
#include "rowwise/common/config.h"

namespace merganser::rowwise {

// What the forward and backward passes have in common.
struct NormInputs {
  RowShape shape;
  Rows x, weight, bias, gate;
  Rows inverse_deviation;  // if given, the forward pass writes it and the backward pass reads it
  float eps;
  float weight_offset;
  GateActivation activation;
  bool centred;  // LayerNorm
  bool batch_invariant;

  // A row's sums follow its group, which few rows make larger, to fill the card.
  [[nodiscard]] RowLimits restricted(RowLimits limits) const {
    if (batch_invariant) limits.multiprocessors = 0;
    return limits;
  }
};

struct NormProblem : NormInputs {
  Rows residual, out, residual_out, mean;
};

struct NormBackwardProblem : NormInputs {
  Rows grad_out, grad_residual_out;
  Rows grad_x, grad_residual, grad_weight, grad_bias, grad_gate;
  // Rows of the weight's and the bias's gradients: 1 or the number of heads, or 0 if absent.
  int weight_rows;
  int bias_rows;

  // Rows this far apart share their weights.
  [[nodiscard]] int weight_period() const { return std::max({weight_rows, bias_rows, 1}); }
  // How many of the two gradients there are to sum.
  [[nodiscard]] int weight_gradients() const {
    return (weight_rows > 0 ? 1 : 0) + (bias_rows > 0 ? 1 : 0);
  }
  // On a GPU, a thread keeps their accumulators and its weights in shared memory.
  [[nodiscard]] int smem_accumulators() const { return 1 + weight_gradients(); }
};

void run_on_cpu(const NormProblem& problem);
void run_on_cpu(const NormBackwardProblem& problem);

inline RowConfig config_for(const NormProblem& p, RowLimits limits) {
  limits.two_inputs = static_cast<bool>(p.residual);
  return choose_config(p.shape, {&p.out, &p.x, &p.residual, &p.gate, &p.residual_out},
                       {&p.weight, &p.bias}, p.restricted(limits));
}

RowConfig config_for(const NormBackwardProblem& problem, RowLimits limits);

// An irregular row's sums depend on its address.
template <std::derived_from<NormInputs> Problem>
Refusal layout_refusal(const Problem& p, const RowConfig& config) {
  if (config.regular || !p.batch_invariant || p.shape.empty()) return {};
  return "needs rows of a multiple of 8 elements, aligned to 16 bytes, for batch_invariant";
}

template <Tier kTier>
void launch_rows(const NormProblem& problem, const RowConfig& config, const Context& context);
template <Tier kTier>
void launch_rows(const NormBackwardProblem& problem, const RowConfig& config,
                 const Context& context);

}  // namespace merganser::rowwise
