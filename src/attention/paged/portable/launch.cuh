#pragma once

#include <algorithm>
#include <numeric>

#include "attention/paged/portable/kernel.cuh"
#include "device/launch.cuh"

namespace merganser::attention::paged::portable {

template <typename L>
void launch(Problem problem, const Context& context) {
  constexpr float kScale = Operands<typename L::T, L::kFloat8>::kScale;
  problem.set_scale(problem.scale * kScale);
  problem.v_scale *= kScale;
  constexpr auto kKernel = paged_attention_kernel<L>;
  device::LaunchShape shape{.threads = L::kThreads, .shared_bytes = sizeof(typename L::Storage)};
  const int blocks = std::min(device::resident_clusters(kKernel, shape, context),
                              L::kBlocksPerSm * device_info(context.device).multiprocessors);
  const int members = std::gcd(problem.key_heads, kMostMembers);
  const Plan plan = make_plan(problem,
                              {.rows = L::kRows,
                               .members = members,
                               .keys = L::kKeys,
                               .workers = std::max(blocks / members, 1),
                               .piece_cost = 1,
                               .split_cost = 4},
                              context);
  shape.blocks = dim3(members, plan.tiling.workers);
  device::launch(kKernel, shape, context, problem, plan);
  merge_pieces(problem, plan, context);
}

}  // namespace merganser::attention::paged::portable
