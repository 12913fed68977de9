// The two scans of the backward pass on Hopper. Neither needs the other, so each has half of the
// card.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/sm90/roles.cuh"
#include "delta/kda_backward/problem.h"
#include "device/launch.cuh"

namespace merganser::delta::kda_backward {
namespace {

using namespace kda::sm90;

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    kda_sm90_scan_kernel(const __grid_constant__ Parameters forwards,
                         const __grid_constant__ Parameters backwards) {
  if (blockIdx.y == 0) {
    run_roles<T, kRule, Pass::forward_scan>(forwards);
  } else {
    run_roles<T, kRule, Pass::reverse_scan>(backwards);
  }
}

void launch_scans(const BackwardWorkspace& workspace, const Context& context) {
  const auto parameters = [](const ScanPass& scan) {
    return make_parameters(scan.problem, scan.schedule);
  };
  const KdaProblem& problem = workspace.forwards.problem;
  const std::int64_t blocks =
      std::min<std::int64_t>(std::int64_t{2} * problem.sequences * problem.heads,
                             device_info(context.device).multiprocessors / 2);
  dispatch_kernel(problem, [&]<typename T, Rule kRule> {
    launch(kda_sm90_scan_kernel<T, kRule>,
           {.blocks = dim3(blocks, 2), .threads = kThreads, .shared_bytes = sizeof(Shared<kRule>)},
           context, parameters(workspace.forwards), parameters(workspace.backwards));
  });
}

}  // namespace

void run_sm90(const KdaBackwardProblem& problem, const Context& context) {
  run_backward(problem, launch_scans,
               problem.rule == Rule::kda ? launch_chunk_gradients : launch_gdn_gradients, context);
}

}  // namespace merganser::delta::kda_backward
