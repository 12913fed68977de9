#pragma once

#include <array>

#include "core/variant.h"
#include "device/cluster_limit.h"
#include "rowwise/teams.h"

// Every row operator has the same three variants. Beside its Problem, it declares:
//
//   void run_on_cpu(const Problem&);
//   Teams teams_for(const Problem&, TeamLimits);
//   template <Tier> void launch_rows(const Problem&, const Teams&, const Context&);
namespace merganser::rowwise {

template <Tier kTier, typename Problem>
void run_on_gpu(const Problem& problem, const Context& context) {
  TeamLimits limits{.multiprocessors = device_info(context.device).multiprocessors,
                    .cluster_blocks = kTier == Tier::sm90 ? kMaxClusterBlocks : 1};
  Teams teams = teams_for(problem, limits);
  if (teams.blocks > device::kSureClusterBlocks) {
    limits.cluster_blocks = device::max_cluster_blocks(context);
    if (teams.blocks > limits.cluster_blocks) teams = teams_for(problem, limits);
  }
  // Hopper adds only clusters, so a team of one block runs the portable kernel there too.
  if (teams.blocks > 1) return launch_rows<kTier>(problem, teams, context);
  launch_rows<Tier::sm80>(problem, teams, context);
}

template <typename Problem>
Refusal gpu_refusal(const Problem& problem) {
  if (teams_for(problem, {.multiprocessors = 1, .cluster_blocks = 1}).contiguous) return {};
  return "needs a stride of 1 along the last axis of every operand";
}

template <typename Problem>
constexpr auto row_variants() {
  constexpr auto kNone = [](const Problem&) { return Refusal(); };
  return std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "up to 16 blocks to a row", gpu_refusal<Problem>,
       MERGANSER_IF_SM90((run_on_gpu<Tier::sm90, Problem>))},
      {"sm80", Tier::sm80, "up to one block to a row", gpu_refusal<Problem>,
       MERGANSER_IF_SM80((run_on_gpu<Tier::sm80, Problem>))},
      {"cpu", Tier::cpu, "a row at a time", kNone,
       [](const Problem& problem, const Context&) { run_on_cpu(problem); }},
  });
}

}  // namespace merganser::rowwise
