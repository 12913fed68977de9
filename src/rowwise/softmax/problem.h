#pragma once

#include "core/variant.h"
#include "rowwise/common/config.h"

namespace merganser::rowwise {

struct SoftmaxProblem {
  RowShape shape;
  Rows x, out;
};

struct SoftmaxBackwardProblem {
  RowShape shape;
  Rows out, grad_out, grad_x;
};

void run_on_cpu(const SoftmaxProblem& problem);
void run_on_cpu(const SoftmaxBackwardProblem& problem);

inline RowConfig config_for(const SoftmaxProblem& p, RowLimits limits) {
  return choose_config(p.shape, {&p.out, &p.x}, {}, limits);
}

inline RowConfig config_for(const SoftmaxBackwardProblem& p, RowLimits limits) {
  limits.two_inputs = true;
  return choose_config(p.shape, {&p.grad_x, &p.out, &p.grad_out}, {}, limits);
}

template <Tier kTier>
void launch_rows(const SoftmaxProblem& problem, const RowConfig& config, const Context& context);
template <Tier kTier>
void launch_rows(const SoftmaxBackwardProblem& problem, const RowConfig& config,
                 const Context& context);

}  // namespace merganser::rowwise
