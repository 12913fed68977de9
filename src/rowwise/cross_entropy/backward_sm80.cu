// Each element's gradient follows from its row's saved statistics, so a row's passes run side by
// side.
#include <algorithm>

#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {
namespace {

template <typename Held, int kVectors, bool kRegular>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_backward_kernel(const __grid_constant__ CrossEntropyProblem p,
                                  const __grid_constant__ Teams teams) {
  const Team<LogitSums, Tier::sm80> team(teams);
  if (team.index() >= p.shape.rows) return;
  const RowIndex at = p.shape.index(team.index());
  const int pass = static_cast<int>(blockIdx.z * gridDim.y + blockIdx.y);
  const auto share = team.share<kVectors, kRegular>(p.grad_logits, at, p.shape.columns, pass);
  Fragment<Held, kVectors> logits;
  logits.load(p.logits, at, share);

  const Label label(p, at);
  const float log_sum_exp = of_row(p.log_sum_exp, at);
  const float upstream = of_row(p.loss, at);
  const float per_weight = upstream / *p.divisors.at<float>(0);
  const float pull = per_weight * of_row(p.row_weight, at) +
                     upstream * 2 * p.z_loss * log_sum_exp / *p.divisors.at<float>(1);
  const float sharp = per_weight * (1 - p.smoothing) * target_weight(p, label);
  const float smooth = per_weight * p.smoothing / static_cast<float>(p.shape.columns);

#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const auto own = share.from(i);
    Vector<float> z = logits[i].template as<float>();
    if (p.softcap != 0) z = Vector<float>::from([&](int j) { return softcapped(z[j], p.softcap); });
    auto grad = Vector<float>::from([&](int j) {
      return pull * fast_exp2((z[j] - log_sum_exp) * kLog2E) -
             (label.index - own.first == j ? sharp : 0);
    });
    if (p.smoothing != 0) {
      const Vector<float> weights = class_weights(p, own);
      grad = Vector<float>::from([&](int j) { return grad[j] - smooth * weights[j]; });
    }
    if (p.softcap != 0) {
      const float scale = 1 / p.softcap;
      grad = Vector<float>::from(
          [&](int j) { return grad[j] * (1 - (z[j] * scale) * (z[j] * scale)); });
    }
    store_vector(label.counts ? grad.template as<Held>() : Vector<Held>{}, p.grad_logits, at, own);
  }
}

}  // namespace

void cross_entropy_backward_gpu(const CrossEntropyProblem& p, const Context& context) {
  if (p.shape.empty()) return;
  const Teams teams = choose_teams(p.shape, {&p.grad_logits, &p.logits}, {&p.weight},
                                   team_limits<Tier::sm80>(context));
  constexpr int kMaxGridHeight = 1 << 15;
  LaunchShape shape = launch_shape(teams, p.shape.rows);
  shape.blocks.y = std::min(teams.passes, kMaxGridHeight);
  shape.blocks.z = ceil_div(teams.passes, kMaxGridHeight);
  dispatch_kernel<4, Tier::sm80>(teams, [&]<typename Held, int kVectors, bool kRegular> {
    launch(cross_entropy_backward_kernel<Held, kVectors, kRegular>, shape, context, p, teams);
  });
}

}  // namespace merganser::rowwise
