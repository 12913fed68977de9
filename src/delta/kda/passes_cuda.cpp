#include <algorithm>

#include "delta/kda/schedule.h"
#include "delta/kda/slot_uses.h"

namespace merganser::delta::kda {

void run_passes(const KdaProblem& problem, const CostModel& cost, PassLauncher launch_pass,
                const Context& context) {
  if (problem.heads == 0) return;
  const int max_cuts = may_cut(problem, cost) ? cut_capacity(problem) : 0;
  const auto blocks_for = [&](std::int64_t segments) {
    return static_cast<int>(std::min<std::int64_t>(segments * problem.heads, cost.blocks));
  };

  Schedule schedule;
  if (max_cuts > 0 || problem.packed) {
    WorkspaceCarver carver(context.workspace);
    schedule = carve_workspace(problem, carver);
    launch_planner(problem, schedule, cost, max_cuts, context);
  }
  if (problem.sequences == 0) return;
  if (max_cuts > 0) {
    launch_pass(problem, schedule, Pass::summary, blocks_for(std::int64_t{2} * max_cuts), context);
    launch_chain(problem, schedule, context);
  }
  launch_pass(problem, schedule, Pass::output,
              blocks_for(std::int64_t{problem.sequences} + max_cuts), context);
  poison_faulty_sequences(problem, context);
}

}  // namespace merganser::delta::kda
