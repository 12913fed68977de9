#include "attention/dense/sm80/boundaries.cuh"

namespace merganser::attention::dense::sm80 {

void mark_bad_boundaries(const ForwardProblem& problem, const Context& context) {
  launch_boundaries(problem, context);
}

}  // namespace merganser::attention::dense::sm80
