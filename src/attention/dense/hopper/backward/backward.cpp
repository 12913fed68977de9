#include "attention/dense/hopper/backward/plan.h"

namespace merganser::attention::dense::hopper {

Refusal refusal(const BackwardProblem& problem) {
  if (Refusal refusal = tensor_core_refusal(problem)) return refusal;
  for (const View<4>& view : {problem.q, problem.k, problem.v, problem.grad_out}) {
    if (view && !tma_can_address(view))
      return "needs the strides of q, k, v and grad_out to lie in [0, 2^40) bytes";
  }
  return {};
}

std::size_t workspace_size(const BackwardProblem& problem) {
  return backward::make_plan(problem, nullptr).bytes;
}

}  // namespace merganser::attention::dense::hopper
