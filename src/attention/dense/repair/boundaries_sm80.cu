// Bad boundaries are a caller's mistake, so one block is enough to replace the results by NaN.
#include "attention/dense/problem.h"
#include "device/launch.cuh"

namespace merganser::attention::dense {
namespace {

constexpr int kThreads = 256;

template <typename Problem>
__global__ void __launch_bounds__(kThreads)
    attention_boundaries_kernel(const __grid_constant__ Problem p) {
  if (__syncthreads_or(p.masks.has_bad_boundary(static_cast<int>(threadIdx.x), kThreads)) != 0)
    p.spoil(whole_block());
}

template <typename Problem>
void launch(const Problem& problem, const Context& context) {
  if (!problem.masks.is_packed()) return;
  device::launch(attention_boundaries_kernel<Problem>, {dim3(1), kThreads}, context, problem);
}

}  // namespace

void mark_bad_boundaries(const ForwardProblem& problem, const Context& context) {
  launch(problem, context);
}

void mark_bad_boundaries(const BackwardProblem& problem, const Context& context) {
  launch(problem, context);
}

}  // namespace merganser::attention::dense
