#include <algorithm>

#include "rowwise/cross_entropy/loss.cuh"
#include "rowwise/team.cuh"

namespace merganser::rowwise {
namespace {

// Each element's gradient follows from its row's saved statistics, so a row's passes are blocks
// side by side. They take the rows from `first_row` on.
template <typename L>
__global__ void __launch_bounds__(kSmallBlockThreads, 4)
    cross_entropy_backward_kernel(const __grid_constant__ LossBackwardProblem p,
                                  const __grid_constant__ Teams teams, unsigned first_row) {
  const Team<L> team(teams, p.shape);
  const TeamRow row =
      team.row(p.grad_logits, first_row + blockIdx.x / teams.passes * blockDim.y + threadIdx.y);
  const Share<L> share = team.share(row, static_cast<int>(blockIdx.x % teams.passes));
  const Held<L> logits = load(p.logits, share);
  const LogitGradient gradient(p, Label(p, row.at),
                               {of_row(p.log_sum_exp, row.at), of_row(p.row_weight, row.at)},
                               of_row(p.grad_loss, row.at));
  gradient.emit(logits, p.grad_logits, share);
}

// Most often the loss's gradient is 1, and this touches no logit. Teams take many rows, so that it
// then costs a single wave of blocks.
template <typename L>
__global__ void __launch_bounds__(kSmallBlockThreads, 4)
    scale_gradient_kernel(const __grid_constant__ LossBackwardProblem p,
                          const __grid_constant__ Teams teams) {
  const Team<L> team(teams, p.shape);
  for (unsigned index = team.index(); index < p.shape.rows; index += gridDim.x * blockDim.y) {
    const TeamRow row = team.row(p.grad_logits, index);
    const float upstream = of_row(p.grad_loss, row.at);
    if (upstream == 1 || !Label(p, row.at).counts) continue;
#pragma unroll 1
    for (int pass = 0; pass < teams.passes; ++pass) {
      const Share<L> share = team.share(row, pass);
      const Held<L> grad = load<Kind::anchor>(p.grad_logits, share);
      store<Kind::anchor>(share.map([&](int i) { return grad[i] * upstream; }), p.grad_logits,
                          share);
    }
  }
}

template <typename L>
void launch_gradient(const LossBackwardProblem& p, const Teams& teams, const Context& context) {
  constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 30;
  const std::int64_t rows_at_once = kMaxBlocks / teams.passes;
  for (std::int64_t first = 0; first < p.shape.rows; first += rows_at_once) {
    LaunchShape shape = launch_shape(teams, std::min(rows_at_once, p.shape.rows - first));
    shape.blocks.x *= teams.passes;
    launch(cross_entropy_backward_kernel<L>, shape, context, p, teams, first);
  }
}

template <typename L>
void launch_scaling(const LossBackwardProblem& p, const Teams& teams, const Context& context) {
  LaunchShape shape = launch_shape(teams, p.shape.rows);
  shape.blocks.x = std::min<unsigned>(shape.blocks.x,
                                      resident_clusters(scale_gradient_kernel<L>, shape, context));
  launch(scale_gradient_kernel<L>, shape, context, p, teams);
}

}  // namespace

void launch_loss_backward(const LossBackwardProblem& p, const Teams& teams,
                          const Context& context) {
  if (p.shape.empty()) return;
  dispatch_layout<Tier::sm80>(teams, [&]<typename L>(L) {
    (p.only_scales ? launch_scaling<L> : launch_gradient<L>)(p, teams, context);
  });
}

}  // namespace merganser::rowwise
