#include "delta/kda/backward/problem.h"

namespace merganser::delta {

void run_backward(const KdaBackwardProblem& problem, WalksLauncher launch_walks,
                  GradientsLauncher launch_gradients, const Context& context) {
  if (problem.heads == 0) return;
  const BackwardWorkspace workspace = carve_workspace(problem, context.workspace);
  GateSums sums;
  if (problem.sequences > 0) {
    // The walks are never cut, so the planner only sorts them, and has no costs to weigh.
    if (problem.packed) launch_planner(problem, workspace.forwards.schedule, {}, 0, context);
    launch_walks(workspace, context);
    sums = launch_gradients(problem, workspace, context);
  }
  if (problem.packed || problem.gate != Gate::log) launch_finish(problem, sums, context);
}

}  // namespace merganser::delta
