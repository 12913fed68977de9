#include "attention/paged/merge_pieces.cuh"

namespace merganser::attention::paged {

void merge_pieces_sm90(const Problem& problem, const Plan& plan, const Context& context) {
  if (!plan.may_split()) return;
  device::launch_dependent(merge_pieces_kernel, merge_shape(problem, plan), context, problem, plan);
}

}  // namespace merganser::attention::paged
