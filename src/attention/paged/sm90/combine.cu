#include "attention/paged/combine.cuh"

namespace merganser::attention::paged::sm90 {

void launch_combine(const Problem& problem, const Plan& plan, const Context& context) {
  if (!plan.may_split()) return;
  device::launch_dependent(combine_splits_kernel, combine_shape(problem, plan), context, problem,
                           plan);
}

}  // namespace merganser::attention::paged::sm90
