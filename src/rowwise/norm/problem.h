#pragma once

#include <cstddef>

#include "core/variant.h"
#include "merganser/rowwise.h"
#include "rowwise/rows.h"

namespace merganser::rowwise {

// What the forward and backward passes have in common.
struct NormInputs {
  RowShape shape;
  Rows x, weight, bias, gate;
  float eps;
  float weight_offset;
  GateActivation activation;
  bool centred;  // LayerNorm
};

struct NormProblem : NormInputs {
  Rows residual, out, residual_out;
};

struct NormBackwardProblem : NormInputs {
  Rows grad_out, grad_residual_out;
  Rows grad_x, grad_residual, grad_weight, grad_bias, grad_gate;
  // Rows of the weight's and the bias's gradients: 1 or the number of heads, or 0 if absent.
  int weight_rows;
  int bias_rows;

  // Rows this far apart share their weights.
  [[nodiscard]] int weight_period() const { return std::max({weight_rows, bias_rows, 1}); }
};

// On a GPU, each team sums the weights' gradients over its own rows, and a second kernel adds those
// up in a fixed order. This is the most teams that the workspace has room for.
int max_backward_teams(const NormBackwardProblem& problem);

// The floats in one team's sums, rounded up to whole sectors.
MERGANSER_HOST_DEVICE inline std::int64_t partial_stride(RowShape shape) {
  return ceil_div(shape.columns, 8) * 8;
}

void norm_cpu(const NormProblem& problem, const Context& context);
void norm_backward_cpu(const NormBackwardProblem& problem, const Context& context);

template <Tier kTier>
void norm_gpu(const NormProblem& problem, const Context& context);
template <Tier kTier>
void norm_backward_gpu(const NormBackwardProblem& problem, const Context& context);

}  // namespace merganser::rowwise
