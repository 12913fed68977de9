// The forward passes on Hopper.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/sm90/roles.cuh"
#include "device/launch.cuh"

namespace merganser::delta::kda {
namespace {

using namespace sm90;

template <typename T, Rule kRule, Pass kPass, bool kFastGates>
__global__ void __launch_bounds__(kThreads, 1)
    kda_sm90_kernel(const __grid_constant__ Parameters parameters) {
  run_roles<T, kRule, kPass, false, kFastGates>(parameters);
}

template <typename T, Rule kRule>
__global__ void __launch_bounds__(kThreads, 1)
    kda_sm90_checkpoints_kernel(const __grid_constant__ Parameters parameters) {
  run_roles<T, kRule, Pass::output, true>(parameters);
}

void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  const Parameters parameters = make_parameters(problem, schedule);
  blocks = std::min(2 * blocks, device_info(context.device).multiprocessors);
  dispatch_kernel(problem, [&]<typename T, Rule kRule> {
    const auto kernel_for = [&]<bool kFastGates> {
      if (pass == Pass::summary) return kda_sm90_kernel<T, kRule, Pass::summary, kFastGates>;
      return problem.checkpoints.count > 0 ? kda_sm90_checkpoints_kernel<T, kRule>
                                           : kda_sm90_kernel<T, kRule, Pass::output, kFastGates>;
    };
    launch(stays_above_floor(problem) ? kernel_for.template operator()<false>()
                                      : kernel_for.template operator()<kRule == Rule::kda>(),
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared<kRule>)},
           context, parameters);
  });
}

}  // namespace

void run_sm90(const KdaProblem& problem, const Context& context) {
  const int blocks = device_info(context.device).multiprocessors;
  const CostModel for_kda{.blocks = blocks,
                          .summary_chunk = 0.8F,
                          .paired_chunk = 0.92F,
                          .segment_start = 7,
                          .chain_link = 0.65F};
  const CostModel for_head_gates{.blocks = blocks,
                                 .summary_chunk = 0.7F,
                                 .paired_chunk = 0.64F,
                                 .segment_start = 6,
                                 .chain_link = 0.95F};
  run_passes(problem, problem.rule == Rule::kda ? for_kda : for_head_gates, launch_pass, context);
}

}  // namespace merganser::delta::kda
