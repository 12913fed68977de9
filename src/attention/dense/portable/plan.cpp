#include "attention/dense/portable/plan.h"

#include "attention/dense/problem.h"

namespace merganser::attention::dense::portable {

Refusal refusal(const ForwardProblem& problem) { return tensor_core_refusal(problem); }
Refusal refusal(const BackwardProblem& problem) { return tensor_core_refusal(problem); }

std::size_t workspace_size(const ForwardProblem& /*problem*/) { return 0; }
std::size_t workspace_size(const BackwardProblem& problem) {
  return RowTerms::bytes(problem, kTermsHeight);
}

}  // namespace merganser::attention::dense::portable
