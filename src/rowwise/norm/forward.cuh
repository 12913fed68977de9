#pragma once

#include "rowwise/norm/moments.cuh"
#include "rowwise/team.cuh"

namespace merganser::rowwise {

// Adds the residual to x, rounded as it is stored: that is all that the backward pass will see.
template <typename Held, int kVectors>
__device__ void add_residual(Fragment<Held, kVectors>& x, const NormProblem& p, RowIndex at,
                             auto share) {
  Fragment<Held, kVectors> residual;
  residual.load(p.residual, at, share);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    x[i] = Vector<Held>::from([&](int j) { return x[i][j] + residual[i][j]; });
    detail::dispatch_stored<Held>(p.residual_out.dtype,
                                  [&]<typename Stored>(std::type_identity<Stored>) {
                                    x[i] = x[i].template as<Stored>().template as<Held>();
                                  });
    store_vector(x[i], p.residual_out, at, share.from(i));
  }
}

template <typename Held, int kVectors, bool kRegular, Tier kTier, bool kCentred>
__global__ void __launch_bounds__(kMaxBlockThreads, sizeof(Held) == 2 ? 2 : 1)
    norm_kernel(const __grid_constant__ NormProblem p, const __grid_constant__ Teams teams) {
  using Statistic = Moments<kCentred, false>;
  Team<Statistic, kTier> team(teams);
  const RowIndex at = p.shape.index(team.index());
  Fragment<Held, kVectors> x;
  // A cluster's weights come from L2, so those that fit the registers are loaded with the row.
  constexpr bool kMayLoadEarly = kTier == Tier::sm90 && kRegular && sizeof(Held) == 2;
  const bool early = kMayLoadEarly && p.weight && p.weight.dtype == teams.held;
  Fragment<Held, kVectors> weights;
  reduce_row<kVectors, kRegular>(
      team, teams.passes, p.out, at, team.columns_of(team.index(), p.shape),
      [&](auto share) {
        x.load(p.x, at, share);
        if constexpr (kWantsPrefetch<kTier, kRegular>)
          team.template prefetch<kVectors>(team.index(), p.shape, share, p.x);
        if (p.residual) add_residual(x, p, at, share);
        if constexpr (kMayLoadEarly) {
          weights.template load<Reuse::often>(
              p.weight, at, Share<true>{share.first, share.step, early ? share.columns : 0});
        }
        return Statistic::of(x, x, share);
      },
      [&](auto share, const Statistic& moments) {
        const float factor = inverse_deviation(moments, p);
        x.pin();
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const auto own = share.from(i);
          const auto scales =
              early ? Vector<float>::from([&](int j) { return weights[i][j] + p.weight_offset; })
                    : load_scales(p, at, own);
          auto y = Vector<float>::from(
              [&](int j) { return (x[i][j] - moments.mean(0)) * factor * scales[j]; });
          if (p.bias) {
            const Vector<float> bias = load_weights(p.bias, at, own);
            y = Vector<float>::from([&](int j) { return y[j] + bias[j]; });
          }
          if (p.gate) {
            const Vector<Held> gate = load_vector<Held>(p.gate, at, own);
            y = Vector<float>::from(
                [&](int j) { return y[j] * Activated(gate[j], p.activation).value; });
          }
          store_vector(y.template as<Held>(), p.out, at, own);
        }
      });
}

template <Tier kTier>
void norm_gpu(const NormProblem& p, const Context& context) {
  if (p.shape.empty()) return;
  const Teams teams = choose_teams(p.shape, {&p.out, &p.x, &p.residual, &p.gate, &p.residual_out},
                                   {&p.weight, &p.bias}, team_limits<kTier>(context));
  if constexpr (kTier == Tier::sm90) {
    if (teams.blocks == 1) return norm_gpu<Tier::sm80>(p, context);
  }
  dispatch_kernel<4, kTier>(teams, [&]<typename Held, int kVectors, bool kRegular> {
    launch(p.centred ? norm_kernel<Held, kVectors, kRegular, kTier, true>
                     : norm_kernel<Held, kVectors, kRegular, kTier, false>,
           launch_shape(teams, p.shape.rows), context, p, teams);
  });
}

extern template void norm_gpu<Tier::sm80>(const NormProblem&, const Context&);

}  // namespace merganser::rowwise
