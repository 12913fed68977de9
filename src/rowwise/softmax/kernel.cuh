#pragma once

#include <cmath>

#include "rowwise/common/online_softmax.cuh"
#include "rowwise/common/row_group.cuh"
#include "rowwise/softmax/problem.h"

namespace merganser::rowwise {

template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    softmax_kernel(const __grid_constant__ SoftmaxProblem p,
                   const __grid_constant__ RowConfig config) {
  RowGroup<L> group(config, p.shape);
  // A thread's exponentials are relative to its own max until the row's is known.
  Floats<L> exps;
  OnlineSoftmax local;
  group.reduce(
      group.row(p.out),
      [&](const ThreadSlice<L>& slice) {
        const Elements<L> x = load(p.x, slice, -INFINITY);
        group.prefetch_ahead(slice, p.x);
        local = {};
        exps = local.add(x);
        return local;
      },
      [&](const ThreadSlice<L>& slice, const OnlineSoftmax& total) {
        const float scale = total.probability(local.max);
        store<Access::anchor>(slice.map([&](int i) { return exps[i] * scale; }), p.out, slice);
      });
}

template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    softmax_backward_kernel(const __grid_constant__ SoftmaxBackwardProblem p,
                            const __grid_constant__ RowConfig config) {
  RowGroup<L> group(config, p.shape);
  Elements<L> out, grad;
  group.reduce(
      group.row(p.grad_x),
      [&](const ThreadSlice<L>& slice) {
        out = load(p.out, slice);
        grad = load(p.grad_out, slice);
        group.prefetch_ahead(slice, p.out, p.grad_out);
        Sums<1> local;
        slice.for_each([&](int i) { local.values[0] += out[i] * grad[i]; });
        return local;
      },
      [&](const ThreadSlice<L>& slice, const Sums<1>& dot) {
        out.pin();
        grad.pin();
        store<Access::anchor>(slice.map([&](int i) { return out[i] * (grad[i] - dot.values[0]); }),
                              p.grad_x, slice);
      });
}

template <Tier kTier>
void launch_rows(const SoftmaxProblem& p, const RowConfig& config, const Context& context) {
  if (p.shape.empty()) return;
  dispatch_reduce_layout<kTier>(config, [&]<typename L>(L) {
    launch(softmax_kernel<L>, launch_shape(config, p.shape.rows), context, p, config);
  });
}

template <Tier kTier>
void launch_rows(const SoftmaxBackwardProblem& p, const RowConfig& config, const Context& context) {
  if (p.shape.empty()) return;
  dispatch_reduce_layout<kTier>(config, [&]<typename L>(L) {
    launch(softmax_backward_kernel<L>, launch_shape(config, p.shape.rows), context, p, config);
  });
}

}  // namespace merganser::rowwise
