#include "delta/kda_backward/problem.h"

namespace merganser::delta::kda_backward {

void run_backward(const KdaBackwardProblem& problem, ScansLauncher launch_scans,
                  GradientsLauncher launch_gradients, const Context& context) {
  if (problem.heads == 0) return;
  WorkspaceCarver carver(context.workspace);
  const BackwardWorkspace workspace = carve_workspace(problem, carver);
  GatePartials partials;
  if (problem.sequences > 0) {
    // The scans are never cut, so the planner only sorts them, and has no costs to weigh.
    if (problem.packed) launch_planner(problem, workspace.forwards.schedule, {}, 0, context);
    launch_scans(workspace, context);
    partials = launch_gradients(problem, workspace, context);
  }
  if (problem.packed || problem.gate != Gate::log) launch_finish(problem, partials, context);
}

}  // namespace merganser::delta::kda_backward
