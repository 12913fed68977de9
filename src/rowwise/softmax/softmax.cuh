#pragma once

#include <cmath>

#include "rowwise/exponentials.cuh"
#include "rowwise/softmax/problem.h"
#include "rowwise/team.cuh"

namespace merganser::rowwise {

template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    softmax_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Teams teams) {
  Team<L> team(teams, p.shape);
  // A thread's exponentials are relative to its own largest element until the row's is known.
  Floats<L> exponentials;
  Exponentials own;
  team.reduce(
      team.row(p.out),
      [&](const Share<L>& share) {
        const Held<L> x = load(p.x, share, -INFINITY);
        team.prefetch_ahead(share, p.x);
        own = {};
        exponentials = own.add(x);
        return own;
      },
      [&](const Share<L>& share, const Exponentials& total) {
        const float scale = total.probability(own.largest);
        store<Kind::anchor>(share.map([&](int i) { return exponentials[i] * scale; }), p.out,
                            share);
      });
}

template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    softmax_backward_kernel(const __grid_constant__ SoftmaxBackwardProblem p,
                            const __grid_constant__ Teams teams) {
  Team<L> team(teams, p.shape);
  Held<L> out, grad;
  team.reduce(
      team.row(p.grad_x),
      [&](const Share<L>& share) {
        out = load(p.out, share);
        grad = load(p.grad_out, share);
        team.prefetch_ahead(share, p.out, p.grad_out);
        Sums<1> own;
        share.for_each([&](int i) { own.of[0] += out[i] * grad[i]; });
        return own;
      },
      [&](const Share<L>& share, const Sums<1>& dot) {
        out.pin();
        grad.pin();
        store<Kind::anchor>(share.map([&](int i) { return out[i] * (grad[i] - dot.of[0]); }),
                            p.grad_x, share);
      });
}

template <Tier kTier>
void launch_rows(const SoftmaxProblem& p, const Teams& teams, const Context& context) {
  if (p.shape.empty()) return;
  dispatch_holding_layout<kTier>(teams, [&]<typename L>(L) {
    launch(softmax_kernel<L>, launch_shape(teams, p.shape.rows), context, p, teams);
  });
}

template <Tier kTier>
void launch_rows(const SoftmaxBackwardProblem& p, const Teams& teams, const Context& context) {
  if (p.shape.empty()) return;
  dispatch_holding_layout<kTier>(teams, [&]<typename L>(L) {
    launch(softmax_backward_kernel<L>, launch_shape(teams, p.shape.rows), context, p, teams);
  });
}

}  // namespace merganser::rowwise
