// The forward passes on Hopper.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/hopper/roles.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

using namespace hopper;

template <typename T, Rule kRule, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_kernel(const __grid_constant__ Parameters parameters) {
  run_roles<T, kRule, kPass>(parameters);
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_checkpoints_kernel(const __grid_constant__ Parameters parameters) {
  run_roles<T, kRule, Pass::output, true>(parameters);
}

void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  const Parameters parameters = make_parameters(problem, schedule);
  blocks = std::min(2 * blocks, device_info(context.device).multiprocessors);
  dispatch_kernel(problem, [&]<typename T, Rule kRule> {
    const auto output = problem.checkpoints.count > 0 ? kda_hopper_checkpoints_kernel<T, kRule>
                                                      : kda_hopper_kernel<T, kRule, Pass::output>;
    launch(pass == Pass::output ? output : kda_hopper_kernel<T, kRule, Pass::summary>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared<kRule>)}, context,
           parameters);
  });
}

}  // namespace

void kda_sm90(const KdaProblem& problem, const Context& context) {
  // The gated delta rule's chunks are quicker, so the rest weighs more.
  const bool quick = problem.rule == Rule::gated_delta;
  const CostModel cost{.blocks = device_info(context.device).multiprocessors,
                       .summary_chunk = 0.8F,
                       .run_start = quick ? 12.0F : 7.0F,
                       .chain_link = quick ? 1.5F : 0.65F};
  run_passes(problem, cost, launch_pass, context);
}

}  // namespace merganser::delta
