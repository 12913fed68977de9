#pragma once

#include <numeric>

#include "attention/paged/portable/kernel.cuh"
#include "device/launch.cuh"

namespace merganser::attention::paged::portable {

template <typename L>
void launch(const Problem& problem, const Context& context) {
  constexpr auto kKernel = paged_attention_kernel<L>;
  device::LaunchShape shape{.threads = L::kThreads, .shared_bytes = sizeof(typename L::Storage)};
  const int blocks = device::resident_clusters(kKernel, shape, context);
  // Neighbouring heads lie side by side in a page, so their thread blocks read it together.
  const int heads = std::gcd(problem.key_heads, blocks);
  const Plan plan = make_plan(problem,
                              {.rows = L::kRows,
                               .heads = heads,
                               .keys = L::kKeys,
                               .workers = blocks / heads,
                               .piece_cost = 1,
                               .split_cost = 2},
                              context);
  shape.blocks = dim3(heads, plan.tiling.workers);
  device::launch(kKernel, shape, context, problem, plan);
  merge_pieces(problem, plan, context);
}

}  // namespace merganser::attention::paged::portable
