#include "attention/dense/hopper/backward/plan.h"

namespace merganser::attention::dense::hopper {

void run(const BackwardProblem& problem, const Context& context) {
  const backward::Plan plan = backward::make_plan(problem, context.workspace);
  backward::sort_strips(problem.masks, plan, context);
  prepare_rows(problem, plan.terms, plan.cleared, context);
  backward::run_passes(problem, plan, context);
  for (const backward::Output& output : {plan.grad_q, plan.grad_k, plan.grad_v})
    backward::finish_sums(problem.masks, output, context);
  finish_gradients(problem, plan.terms, context);
}

}  // namespace merganser::attention::dense::hopper
