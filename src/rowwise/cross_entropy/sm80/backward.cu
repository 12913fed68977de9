#include <algorithm>

#include "rowwise/common/row_group.cuh"
#include "rowwise/cross_entropy/loss.cuh"

namespace merganser::rowwise {
namespace {

// Up to this size, a float32 log-sum-exp's rounding does not show in a gradient of the row's dtype.
template <typename L>
constexpr float kSafeLogSumExp = sizeof(typename L::Element) == 4 ? 64 : 512;

// By every thread of the block.
template <typename L>
__device__ OnlineSoftmax recompute_softmax(RowGroup<L>& group, const GroupRow& row,
                                           const LossInputs& p, int passes) {
  OnlineSoftmax stats;
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const ThreadSlice<L> slice = group.slice_of(row, pass);
    const Elements<L> logits = load(p.logits, slice, -INFINITY);
    slice.for_each_part([&](const auto& part) { stats.add(capped(logits.get(part), p, part)); });
  }
  return group.all_reduce(stats);
}

// Each element's gradient follows from its row's saved statistics, so a row's passes are blocks
// side by side. They take the rows from `first_row` on. The rare row whose log-sum-exp is too large
// to keep its digits goes to its first block alone, which recomputes its max and sum.
template <typename L>
__global__ void __launch_bounds__(kSmallBlockThreads, L::kVectors == 1 ? 5 : 4)
    cross_entropy_backward_kernel(const __grid_constant__ LossBackwardProblem p,
                                  const __grid_constant__ RowConfig config, unsigned first_row) {
  RowGroup<L> group(config, p.shape);
  const GroupRow row =
      group.row(p.grad_logits, first_row + blockIdx.x / config.passes * blockDim.y + threadIdx.y);
  const int own_pass = static_cast<int>(blockIdx.x % config.passes);
  const ThreadSlice<L> slice = group.slice_of(row, own_pass);
  const Elements<L> logits = load(p.logits, slice);
  const float log_sum_exp = row_scalar(p.log_sum_exp, row.at);
  LogitGradient gradient(p, Label(p, row.at), {log_sum_exp, row_scalar(p.row_weight, row.at)},
                         row_scalar(p.grad_loss, row.at));
  const bool is_coarse = fabsf(log_sum_exp) > kSafeLogSumExp<L>;
  // Groups that share a warp also share its shuffles.
  if (!__any_sync(kAllLanes, is_coarse)) [[likely]]
    return gradient.write(logits, p.grad_logits, slice);

  if (own_pass != 0) return;
  const OnlineSoftmax stats = recompute_softmax(group, row, p, config.passes);
  if (is_coarse && is_own_log_sum_exp(log_sum_exp, stats.max, logf(stats.sum)))
    gradient.normalise_by(stats);
  // A vector at a time, which keeps this path's code small.
#pragma unroll 1
  for (int vector = 0; vector < config.passes * L::kVectors; ++vector) {
    auto part = group.slice_of(row, vector / L::kVectors).template part<true>(vector % L::kVectors);
    if (part.vector_index != 0) part.edge = -1;
    gradient.write(load(p.logits, part), p.grad_logits, part);
  }
}

// Most often the loss's gradient is 1, and this touches no logit. Groups take many rows, so that it
// then costs a single wave of blocks.
template <typename L>
__global__ void __launch_bounds__(kSmallBlockThreads, 4)
    scale_gradient_kernel(const __grid_constant__ LossBackwardProblem p,
                          const __grid_constant__ RowConfig config) {
  const RowGroup<L> group(config, p.shape);
  for (unsigned index = group.index(); index < p.shape.rows; index += gridDim.x * blockDim.y) {
    const GroupRow row = group.row(p.grad_logits, index);
    const float upstream = row_scalar(p.grad_loss, row.at);
    if (upstream == 1 || !Label(p, row.at).counts) continue;
#pragma unroll 1
    for (int pass = 0; pass < config.passes; ++pass) {
      const ThreadSlice<L> slice = group.slice_of(row, pass);
      const Elements<L> grad = load<Access::anchor>(p.grad_logits, slice);
      store<Access::anchor>(slice.map([&](int i) { return grad[i] * upstream; }), p.grad_logits,
                            slice);
    }
  }
}

template <typename L>
void launch_gradient(const LossBackwardProblem& p, const RowConfig& config,
                     const Context& context) {
  constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 30;
  const std::int64_t rows_at_once = kMaxBlocks / config.passes;
  for (std::int64_t first = 0; first < p.shape.rows; first += rows_at_once) {
    LaunchShape shape = launch_shape(config, std::min(rows_at_once, p.shape.rows - first));
    shape.blocks.x *= config.passes;
    launch(cross_entropy_backward_kernel<L>, shape, context, p, config, first);
  }
}

template <typename L>
void launch_scaling(const LossBackwardProblem& p, const RowConfig& config, const Context& context) {
  LaunchShape shape = launch_shape(config, p.shape.rows);
  shape.blocks.x = std::min<unsigned>(shape.blocks.x,
                                      resident_clusters(scale_gradient_kernel<L>, shape, context));
  launch(scale_gradient_kernel<L>, shape, context, p, config);
}

}  // namespace

void launch_loss_backward(const LossBackwardProblem& p, const RowConfig& config,
                          const Context& context) {
  if (p.shape.empty()) return;
  dispatch_layout<Tier::sm80>(config, [&]<typename L>(L) {
    (p.only_scales ? launch_scaling<L> : launch_gradient<L>)(p, config, context);
  });
}

}  // namespace merganser::rowwise
