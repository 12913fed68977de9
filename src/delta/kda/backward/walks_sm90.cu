// The two walks of the backward pass on Hopper. Neither needs the other, so each has half of the
// card.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/backward/problem.h"
#include "delta/kda/hopper/roles.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

using namespace hopper;

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_walks_kernel(const __grid_constant__ Parameters forwards,
                            const __grid_constant__ Parameters backwards) {
  if (blockIdx.y == 0) {
    run_roles<T, kRule, Pass::replay>(forwards);
  } else {
    run_roles<T, kRule, Pass::reverse>(backwards);
  }
}

void launch_walks(const BackwardWorkspace& workspace, const Context& context) {
  const auto parameters = [](const Walk& walk) {
    return make_parameters(walk.problem, walk.schedule);
  };
  const KdaProblem& problem = workspace.forwards.problem;
  const std::int64_t blocks =
      std::min<std::int64_t>(std::int64_t{2} * problem.sequences * problem.heads,
                             device_info(context.device).multiprocessors / 2);
  dispatch_kernel(problem, [&]<typename T, Rule kRule> {
    launch(kda_hopper_walks_kernel<T, kRule>,
           {.blocks = dim3(blocks, 2), .threads = kThreads, .shared_bytes = sizeof(Shared<kRule>)},
           context, parameters(workspace.forwards), parameters(workspace.backwards));
  });
}

}  // namespace

void kda_backward_sm90(const KdaBackwardProblem& problem, const Context& context) {
  run_backward(problem, launch_walks,
               problem.rule == Rule::kda ? launch_chunk_gradients : launch_span_gradients, context);
}

}  // namespace merganser::delta
