#pragma once

#include <array>

#include "core/variant.h"
#include "device/cluster_limit.h"
#include "rowwise/common/config.h"

// Every row operator has the same three variants. Beside its Problem, it declares:
//
//   void run_on_cpu(const Problem&);
//   RowConfig config_for(const Problem&, RowLimits);
//   template <Tier> void launch_rows(const Problem&, const RowConfig&, const Context&);
namespace merganser::rowwise {

template <Tier kTier, typename Problem>
void run_on_gpu(const Problem& problem, const Context& context) {
  RowLimits limits{.multiprocessors = device_info(context.device).multiprocessors,
                   .cluster_blocks = kTier == Tier::sm90 ? kMaxClusterBlocks : 1};
  RowConfig config = config_for(problem, limits);
  if (config.blocks > device::kSureClusterBlocks) {
    limits.cluster_blocks = device::max_cluster_blocks(context);
    if (config.blocks > limits.cluster_blocks) config = config_for(problem, limits);
  }
  // Hopper adds only clusters, so a group of one block runs the portable kernel there too.
  if (config.blocks > 1) return launch_rows<kTier>(problem, config, context);
  launch_rows<Tier::sm80>(problem, config, context);
}

template <typename Problem>
Refusal gpu_refusal(const Problem& problem) {
  const RowConfig config = config_for(problem, {.multiprocessors = 1, .cluster_blocks = 1});
  if (!config.contiguous) return "needs a stride of 1 along the last axis of every operand";
  if constexpr (requires { layout_refusal(problem, config); })
    return layout_refusal(problem, config);
  return {};
}

template <typename Problem>
constexpr auto row_variants() {
  return std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "up to 16 blocks to a row", gpu_refusal<Problem>,
       MERGANSER_IF_SM90((run_on_gpu<Tier::sm90, Problem>))},
      {"sm80", Tier::sm80, "up to one block to a row", gpu_refusal<Problem>,
       MERGANSER_IF_SM80((run_on_gpu<Tier::sm80, Problem>))},
      {"cpu", Tier::cpu, "a row at a time", nullptr,
       [](const Problem& problem, const Context&) { run_on_cpu(problem); }},
  });
}

}  // namespace merganser::rowwise
