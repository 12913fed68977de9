#pragma once

#include "core/variant.h"
#include "rowwise/teams.h"

namespace merganser::rowwise {

struct SoftmaxProblem {
  RowShape shape;
  Rows x, out;
};

struct SoftmaxBackwardProblem {
  RowShape shape;
  Rows out, grad_out, grad_x;
};

void run_on_cpu(const SoftmaxProblem& problem);
void run_on_cpu(const SoftmaxBackwardProblem& problem);

inline Teams teams_for(const SoftmaxProblem& p, TeamLimits limits) {
  return choose_teams(p.shape, {&p.out, &p.x}, {}, limits);
}

inline Teams teams_for(const SoftmaxBackwardProblem& p, TeamLimits limits) {
  limits.two_inputs = true;
  return choose_teams(p.shape, {&p.grad_x, &p.out, &p.grad_out}, {}, limits);
}

template <Tier kTier>
void launch_rows(const SoftmaxProblem& problem, const Teams& teams, const Context& context);
template <Tier kTier>
void launch_rows(const SoftmaxBackwardProblem& problem, const Teams& teams, const Context& context);

}  // namespace merganser::rowwise
