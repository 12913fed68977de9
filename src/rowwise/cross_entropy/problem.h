#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "core/variant.h"
#include "core/workspace.h"
#include "merganser/rowwise.h"
#include "rowwise/common/config.h"

// With z the (softcapped) logits, t the target, w the class weights and s the smoothing, a row has
// the label weights y(c) = w(c) (s / N + (1 - s) [c = t]). Its loss is the sum of
// y(c) (log_sum_exp - z(c)), and its row_weight is the sum of y. The mean divides the losses by the
// sum of w(t), and the z-losses by the number of rows that count: those are the two `divisors`.
namespace merganser::rowwise {

// What the forward and backward passes have in common.
struct LossInputs {
  RowShape shape;
  Rows logits, target, weight, log_sum_exp, row_weight;
  View<1> divisors;

  std::int64_t ignore_index;
  Reduction reduction;
  float smoothing;
  float softcap;  // 0 for none
  float z_loss;
};

struct LossProblem : LossInputs {
  Rows loss;  // a scalar has strides of zero
  // Whether to replace the logits by their gradient, taking that of the loss to be 1.
  bool writes_gradient;
};

struct LossBackwardProblem : LossInputs {
  Rows grad_loss;
  Rows grad_logits;  // it may be the logits
  // Whether the forward pass wrote the gradient, and it only remains to scale that.
  bool only_scales;
};

// What a row's target says.
struct Label {
  bool counts;
  int index;  // -1 if it is out of range

  Label() = default;
  MERGANSER_HOST_DEVICE Label(const LossInputs& p, RowIndex at) {
    const std::int64_t target = load_index(p.target, at.outer, at.head);
    counts = target != p.ignore_index;
    index = target >= 0 && target < p.shape.columns ? static_cast<int>(target) : -1;
  }
};

// Whether a saved float32 log-sum-exp is that of the row itself, as `largest + log_sum`, to within
// its rounding. Otherwise the caller's covers more classes than these, and is taken as it is.
template <typename Real>
MERGANSER_HOST_DEVICE bool is_own_log_sum_exp(Real saved, Real largest, Real log_sum) {
  return std::fabs(largest - saved + log_sum) <= std::fabs(saved) * FLT_EPSILON;
}

inline constexpr int kMaxLossSumBlocks = 512;
inline constexpr int kLossSumBytes = 16;

// Only a call with a reduction has one.
struct LossWorkspace {
  WorkspaceCarver carver;
  void* block_totals = nullptr;  // of each block that sums the losses
  float* row_losses = nullptr;

  explicit LossWorkspace(const LossProblem& p, void* memory = nullptr) : carver(memory) {
    if (p.reduction == Reduction::none) return;
    block_totals = carver.take<std::byte>(std::size_t{kMaxLossSumBlocks} * kLossSumBytes);
    row_losses = carver.take<float>(p.shape.rows);
  }
};

void run_on_cpu(const LossProblem& problem);
void run_on_cpu(const LossBackwardProblem& problem);

inline RowConfig config_for(const LossProblem& p, RowLimits limits) {
  // The loss alone streams through its rows, so a group is only as large as it takes to fill the
  // card.
  if (!p.writes_gradient) {
    const int blocks = 4 * limits.multiprocessors / std::max(p.shape.rows, 1);
    limits.cluster_blocks =
        std::clamp(static_cast<int>(std::bit_floor<unsigned>(blocks)), 1, limits.cluster_blocks);
    if (blocks < 2 * limits.cluster_blocks) limits.block_threads = kSmallBlockThreads;
    if (p.shape.rows >= 256 * limits.multiprocessors) limits.block_threads = kWarpSize;
  }
  return choose_config(p.shape, {&p.logits}, {&p.weight}, limits);
}

// Nothing is reduced, so a row's passes are small blocks of their own.
inline RowConfig config_for(const LossBackwardProblem& p, RowLimits limits) {
  limits.cluster_blocks = 1;
  limits.block_threads = kSmallBlockThreads;
  return choose_config(p.shape, {&p.grad_logits, &p.logits}, {&p.weight}, limits);
}

template <Tier kTier>
void launch_rows(const LossProblem& problem, const RowConfig& config, const Context& context);

void launch_loss_backward(const LossBackwardProblem& problem, const RowConfig& config,
                          const Context& context);
// One kernel serves every card.
template <Tier>
void launch_rows(const LossBackwardProblem& problem, const RowConfig& config,
                 const Context& context) {
  launch_loss_backward(problem, config, context);
}

}  // namespace merganser::rowwise
