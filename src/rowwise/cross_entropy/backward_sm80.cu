#include <algorithm>

#include "rowwise/cross_entropy/loss.cuh"
#include "rowwise/team.cuh"

namespace merganser::rowwise {
namespace {

// Up to this size, a float32 log-sum-exp's rounding does not show in a gradient of the row's dtype.
template <typename L>
constexpr float kSafeLogSumExp = sizeof(typename L::Held) == 4 ? 64 : 512;

// By every thread of the block.
template <typename L>
__device__ Exponentials sum_again(Team<L>& team, const TeamRow& row, const LossInputs& p,
                                  int passes) {
  Exponentials sums;
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const Share<L> share = team.share(row, pass);
    const Held<L> logits = load(p.logits, share, -INFINITY);
    share.for_each_part([&](const auto& part) { sums.add(capped(logits.of(part), p, part)); });
  }
  return team.sum(sums);
}

// Each element's gradient follows from its row's saved statistics, so a row's passes are blocks
// side by side. They take the rows from `first_row` on. The rare row whose log-sum-exp is too large
// to keep its digits goes to its first block alone, which sums it again.
template <typename L>
__global__ void __launch_bounds__(kSmallBlockThreads, 4)
    cross_entropy_backward_kernel(const __grid_constant__ LossBackwardProblem p,
                                  const __grid_constant__ Teams teams, unsigned first_row) {
  Team<L> team(teams, p.shape);
  const TeamRow row =
      team.row(p.grad_logits, first_row + blockIdx.x / teams.passes * blockDim.y + threadIdx.y);
  const int own_pass = static_cast<int>(blockIdx.x % teams.passes);
  const Share<L> share = team.share(row, own_pass);
  const Held<L> logits = load(p.logits, share);
  const float log_sum_exp = of_row(p.log_sum_exp, row.at);
  LogitGradient gradient(p, Label(p, row.at), {log_sum_exp, of_row(p.row_weight, row.at)},
                         of_row(p.grad_loss, row.at));
  const bool is_coarse = fabsf(log_sum_exp) > kSafeLogSumExp<L>;
  // Teams that share a warp also share its shuffles.
  if (!__any_sync(kAllLanes, is_coarse)) [[likely]]
    return gradient.emit(logits, p.grad_logits, share);

  if (own_pass != 0) return;
  const Exponentials sums = sum_again(team, row, p, teams.passes);
  if (is_coarse && is_own_log_sum_exp(log_sum_exp, sums.largest, logf(sums.sum)))
    gradient.normalise_by(sums);
  // A vector at a time, which keeps this path's code small.
#pragma unroll 1
  for (int vector = 0; vector < teams.passes * L::kVectors; ++vector) {
    auto part = team.share(row, vector / L::kVectors).template part<true>(vector % L::kVectors);
    if (part.slot != 0) part.edge = -1;
    gradient.emit(load(p.logits, part), p.grad_logits, part);
  }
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
