#pragma once

#include <cmath>

#include "device/math.cuh"
#include "rowwise/exponentials.cuh"
#include "rowwise/softmax/problem.h"
#include "rowwise/team.cuh"

namespace merganser::rowwise {

struct Dot {
  float sum = 0;

  __device__ Dot operator+(const Dot& other) const { return {sum + other.sum}; }
};

template <typename Held, int kVectors, bool kRegular, Tier kTier>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    softmax_kernel(const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Teams teams) {
  Team<Exponentials, kTier> team(teams);
  const RowIndex at = p.shape.index(team.index());
  // A thread's exponentials are relative to its own largest element until the row's is known.
  Fragment<float, kVectors> exponentials;
  Exponentials part;
  reduce_row<kVectors, kRegular>(
      team, teams.passes, p.out, at, team.columns_of(team.index(), p.shape),
      [&](auto share) {
        Fragment<Held, kVectors> x;
        x.load(p.x, at, share, -INFINITY);
        if constexpr (kWantsPrefetch<kTier, kRegular>)
          team.template prefetch<kVectors>(team.index(), p.shape, share, p.x);
        part = {};
        x.for_each([&](int i, int j) { part.largest = fmaxf(part.largest, x[i][j]); });
#pragma unroll
        for (int i = 0; i < kVectors; ++i)
          exponentials[i] = Vector<float>::from([&](int j) { return part.relative(x[i][j]); });
        x.for_each([&](int i, int j) { part.sum += exponentials[i][j]; });
        return part;
      },
      [&](auto share, const Exponentials& total) {
        const float scale = total.relative(part.largest) * fast_reciprocal(total.sum);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          store_vector(Vector<Held>::from([&](int j) { return exponentials[i][j] * scale; }), p.out,
                       at, share.from(i));
        }
      });
}

template <typename Held, int kVectors, bool kRegular, Tier kTier>
__global__ void __launch_bounds__(kMaxBlockThreads,
                                  sizeof(Held) == 2 && (kRegular || kVectors < 4) ? 2 : 1)
    softmax_backward_kernel(const __grid_constant__ SoftmaxBackwardProblem p,
                            const __grid_constant__ Teams teams) {
  Team<Dot, kTier> team(teams);
  const RowIndex at = p.shape.index(team.index());
  Fragment<Held, kVectors> out;
  Fragment<Held, kVectors> grad;
  reduce_row<kVectors, kRegular>(
      team, teams.passes, p.grad_x, at, team.columns_of(team.index(), p.shape),
      [&](auto share) {
        out.load(p.out, at, share);
        grad.load(p.grad_out, at, share);
        if constexpr (kWantsPrefetch<kTier, kRegular>)
          team.template prefetch<kVectors>(team.index(), p.shape, share, p.out, p.grad_out);
        Dot part;
        out.for_each([&](int i, int j) { part.sum += out[i][j] * grad[i][j]; });
        return part;
      },
      [&](auto share, const Dot& dot) {
        out.pin();
        grad.pin();
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          store_vector(
              Vector<Held>::from([&](int j) { return out[i][j] * (grad[i][j] - dot.sum); }),
              p.grad_x, at, share.from(i));
        }
      });
}

template <Tier kTier>
void softmax_gpu(const SoftmaxProblem& problem, const Context& context) {
  if (problem.shape.empty()) return;
  const Teams teams =
      choose_teams(problem.shape, {&problem.out, &problem.x}, {}, team_limits<kTier>(context));
  if constexpr (kTier == Tier::sm90) {
    if (teams.blocks == 1) return softmax_gpu<Tier::sm80>(problem, context);
  }
  dispatch_kernel<4, kTier>(teams, [&]<typename Held, int kVectors, bool kRegular> {
    launch(softmax_kernel<Held, kVectors, kRegular, kTier>, launch_shape(teams, problem.shape.rows),
           context, problem, teams);
  });
}

template <Tier kTier>
void softmax_backward_gpu(const SoftmaxBackwardProblem& problem, const Context& context) {
  if (problem.shape.empty()) return;
  const Teams teams =
      choose_teams(problem.shape, {&problem.grad_x, &problem.out, &problem.grad_out}, {},
                   team_limits<kTier>(context));
  if constexpr (kTier == Tier::sm90) {
    if (teams.blocks == 1) return softmax_backward_gpu<Tier::sm80>(problem, context);
  }
  dispatch_kernel<4, kTier>(teams, [&]<typename Held, int kVectors, bool kRegular> {
    launch(softmax_backward_kernel<Held, kVectors, kRegular, kTier>,
           launch_shape(teams, problem.shape.rows), context, problem, teams);
  });
}

extern template void softmax_gpu<Tier::sm80>(const SoftmaxProblem&, const Context&);
extern template void softmax_backward_gpu<Tier::sm80>(const SoftmaxBackwardProblem&,
                                                      const Context&);

}  // namespace merganser::rowwise
