#include "attention/paged/combine.cuh"

namespace merganser::attention::paged::sm80 {

void launch_combine(const Problem& problem, const Plan& plan, const Context& context) {
  if (!plan.may_split()) return;
  device::launch(combine_splits_kernel, combine_shape(problem, plan), context, problem, plan);
}

}  // namespace merganser::attention::paged::sm80
