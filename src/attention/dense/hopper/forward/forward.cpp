#include "attention/dense/problem.h"

namespace merganser::attention::dense::hopper {

Refusal refusal(const ForwardProblem& problem) {
  if (Refusal refusal = tensor_core_refusal(problem)) return refusal;
  const Masks& masks = problem.masks;
  if (masks.is_packed() && masks.blocks) return "takes packed sequences or a mask, not both";
  if (masks.batches == 0 || masks.queries == 0) return {};
  if (tma_can_address(problem.q) &&
      (masks.keys == 0 || (tma_can_address(problem.k) && tma_can_address(problem.v))))
    return {};
  return "needs the strides of q, k and v to be positive and under 2^40 bytes";
}

// A counter with which blocks claim their tasks.
std::size_t workspace_size(const ForwardProblem& /*problem*/) { return 16; }

}  // namespace merganser::attention::dense::hopper
