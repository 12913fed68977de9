#include <algorithm>

#include "delta/kda/halves.h"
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
  if (max_cuts > 0 || problem.packed || problem.is_half) {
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
  if (!problem.is_half) poison_faulty_sequences(problem, context);
}

void run_in_halves(const PrefillProblem& problem, void (*run)(const KdaProblem&, const Context&),
                   const Context& context) {
  if (!problem.offset_checkpoints.wanted) return run(problem, context);
  if (problem.heads == 0) return;
  WorkspaceCarver carver(context.workspace);
  Stretch* stretches = carve_stretches(problem, carver);
  launch_halving(problem, stretches, context);
  if (problem.sequences == 0) return;

  Context rest = context;
  rest.workspace = static_cast<std::byte*>(context.workspace) + carver.size();
  rest.workspace_size -= carver.size();
  run(half_of(problem, stretches), rest);
  run(half_of(problem, stretches + problem.sequences), rest);
}

}  // namespace merganser::delta::kda
