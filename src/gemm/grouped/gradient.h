#pragma once

#include "gemm/dense/gradient_pass.h"
#include "gemm/grouped/checker.h"

// What the backward passes of grouped products share.
namespace merganser::matmul::grouped {

struct Summation {
  GroupSums sums;

  // A bias's gradient: each group's sum of the rows.
  static Summation of(const Groups& groups, const Tensor& rows, const Tensor& out) {
    return {{groups, static_cast<int>(columns_of(rows)), View<2>(rows), View<2>(out)}};
  }

  template <Tier kTier>
  void run(const Context& context) const {
    sum<kTier == Tier::cpu ? Tier::cpu : Tier::sm80>(sums, context);
  }
};

// The pass takes the rows past the last group too, but no later step reads those.
Tensor add_gradient_of_acc(const Check& check, const Layer& layer, const Tensor& grad_out,
                           const std::optional<Tensor>& pre_activation, auto& plan) {
  if (!is_activated(layer.activation, layer.gate_layout.has_value())) return grad_out;
  check.that(pre_activation.has_value(), "pre_activation",
             "expected it with an activation or a gate, got none");
  const Tensor grad_acc = plan.scratch(layer.groups.rows, layer.product.n(), grad_out.dtype);
  plan.add(GradientPass{.rows = layer.groups.rows,
                        .by_batch_rows = Divisor(layer.groups.rows),
                        .columns = static_cast<int>(layer.columns),
                        .activation = layer.activation,
                        .gated = layer.gate_layout.has_value(),
                        .layout = layer.gate_layout.value_or(GateLayout::concat),
                        .clamp = GateClamp(layer.gate_limit),
                        .grad_out = as_rows(check, "grad_out", grad_out),
                        .pre_activation = as_rows(check, "pre_activation", pre_activation),
                        .grad_acc = as_rows(check, "workspace", grad_acc)});
  return grad_acc;
}

}  // namespace merganser::matmul::grouped
