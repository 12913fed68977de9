#pragma once

#include "rowwise/norm/moments.cuh"
#include "rowwise/team.cuh"

namespace merganser::rowwise {

// Adds the residual to x, rounded as it is stored: that is all that the backward pass will see.
template <typename L>
__device__ void add_residual(Held<L>& x, const NormProblem& p, const Share<L>& share) {
  const Held<L> residual = load(p.residual, share);
  dispatch_operand<L>(p.residual_out, [&]<typename T>(std::type_identity<T>) {
    const auto sum = Fragment<T, L>::from([&](int i) { return x[i] + residual[i]; });
    store_as<T>(sum, p.residual_out, share);
    x = sum.template as<typename L::Held>();
  });
}

// These bring the weights into L2, or they would wait for memory a second time.
inline constexpr unsigned kFirstTeams = 32;

template <typename L, bool kCentred>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    norm_kernel(const __grid_constant__ NormProblem p, const __grid_constant__ Teams teams) {
  Team<L> team(teams, p.shape);
  const TeamRow row = team.row(p.out);
  MomentFinder<kCentred, false> finder(p.shape);
  Held<L> x;

  const auto load_row = [&](const Share<L>& share) {
    x = load(p.x, share);
    team.prefetch_ahead(share, p.x, p.residual);
    prefetch(p.gate, share);
    if (team.index() < kFirstTeams) {
      prefetch<Kind::weight>(p.weight, share);
      prefetch<Kind::weight>(p.bias, share);
    }
    if (p.residual) add_residual(x, p, share);
  };
  const auto measure = [&](const Share<L>& share) {
    typename decltype(finder)::Totals totals;
    finder.add(totals, x, x, share);
    x.pin();
    return totals;
  };
  const auto emit = [&](const Share<L>& share, const auto& totals) {
    const auto moments = finder.moments(totals);
    const float factor = moments.inverse_deviation(p.eps);
    const auto scaled = [&]<typename P>(const Held<P>& elements, const Floats<P>& scales) {
      return Floats<P>::from(
          [&](int i) { return moments.normalised(elements[i], factor) * scales[i]; });
    };
    if (L::kHasPlainPaths && !p.bias && !p.gate) {
      with_scales(p, share, [&](const auto& scales) {
        store<Kind::anchor>(scaled(x, scales), p.out, share);
      });
    } else {
      share.for_each_part([&]<typename P>(const Share<P>& part) {
        Floats<P> y;
        with_scales(p, part, [&](const auto& scales) { y = scaled(x.of(part), scales); });
        if (p.bias) add_bias(y, p, part);
        if (p.gate) apply_gate(y, p, part);
        store<Kind::anchor>(y, p.out, part);
      });
    }
    if (p.inverse_deviation && row.exists() && team.leads()) {
      of_row(p.inverse_deviation, share.at) = factor;
      of_row(p.mean, share.at) = moments.pivot + moments.offset;
    }
  };
  team.reduce(
      row, load_row, measure, [&](const auto& totals) { return finder.accept(totals); }, emit);
}

template <Tier kTier>
void launch_rows(const NormProblem& p, const Teams& teams, const Context& context) {
  if (p.shape.empty()) return;
  dispatch_holding_layout<kTier>(teams, [&]<typename L>(L) {
    launch(p.centred ? norm_kernel<L, true> : norm_kernel<L, false>,
           launch_shape(teams, p.shape.rows), context, p, teams);
  });
}

}  // namespace merganser::rowwise
