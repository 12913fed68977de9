#pragma once

#include "core/variant.h"
#include "rowwise/rows.h"

namespace merganser::rowwise {

struct SoftmaxProblem {
  RowShape shape;
  Rows x, out;
};

struct SoftmaxBackwardProblem {
  RowShape shape;
  Rows out, grad_out, grad_x;
};

void softmax_cpu(const SoftmaxProblem& problem, const Context& context);
void softmax_backward_cpu(const SoftmaxBackwardProblem& problem, const Context& context);

template <Tier kTier>
void softmax_gpu(const SoftmaxProblem& problem, const Context& context);
template <Tier kTier>
void softmax_backward_gpu(const SoftmaxBackwardProblem& problem, const Context& context);

}  // namespace merganser::rowwise
