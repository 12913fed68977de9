#pragma once

#include "rowwise/common/row_group.cuh"
#include "rowwise/cross_entropy/loss.cuh"

namespace merganser::rowwise {

// The loss needs no row in registers: a group streams through it, in as many passes as it takes.
template <typename L, bool kPlain>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_kernel(const __grid_constant__ LossProblem p,
                         const __grid_constant__ RowConfig config, const Rows losses) {
  RowGroup<L> group(config, p.shape);
  GroupRow row = group.row(p.logits);
  const bool stores_loss = row.exists() && group.is_leader();
  const Label label(p, row.at);
  if (!label.counts) row.columns = 0;

  std::conditional_t<kPlain, OnlineSoftmax, LogitStats> stats;
#pragma unroll 1
  for (int pass = 0; pass < config.passes; ++pass) {
    const ThreadSlice<L> slice = group.slice_of(row, pass);
    const Elements<L> logits = load<Access::anchor>(p.logits, slice, -INFINITY);
    if constexpr (kPlain) {
      stats.add(logits);
    } else {
      stats.add(logits, p, slice);
    }
  }
  const float target_value = stores_loss ? target_logit(p, row.at, label) : 0;
  stats = group.all_reduce(stats);
  if (stores_loss) store_row_loss({stats}, target_value, p, label, losses, row.at);
}

// In place, only the thread that will overwrite the target's logit may read it.
template <typename L>
__device__ bool stores_loss_in_place(const RowGroup<L>& group, const GroupRow& row,
                                     const ThreadSlice<L>& slice, Label label) {
  return label.index >= 0 ? slice.has_column(label.index) : row.exists() && group.is_leader();
}

// Keeps the row, and replaces it by its gradient. The divisors must be known already.
template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    cross_entropy_in_place_kernel(const __grid_constant__ LossProblem p,
                                  const __grid_constant__ RowConfig config, const Rows losses) {
  RowGroup<L> group(config, p.shape);
  const GroupRow row = group.row(p.logits);
  Elements<L> logits;
  group.reduce(
      row,
      [&](const ThreadSlice<L>& slice) {
        logits = load<Access::anchor>(p.logits, slice, -INFINITY);
        group.prefetch_ahead(slice, p.logits);
        LogitStats stats;
        stats.add(logits, p, slice);
        return stats;
      },
      [&](const ThreadSlice<L>& slice, const LogitStats& stats) {
        const Label label(p, slice.at);
        if (stores_loss_in_place(group, row, slice, label))
          store_row_loss(stats, target_logit(p, slice.at, label), p, label, losses, slice.at);
        logits.pin();
        LogitGradient gradient(p, label, RowSummary::of(stats, p, label), 1);
        gradient.normalise_by(stats.softmax);
        gradient.write(logits, p.logits, slice);
      });
}

// With no options, that is a scaled softmax, in which the target's element is then corrected.
template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_in_place_plain_kernel(const __grid_constant__ LossProblem p,
                                        const __grid_constant__ RowConfig config,
                                        const Rows losses) {
  RowGroup<L> group(config, p.shape);
  const GroupRow row = group.row(p.logits);
  const ThreadSlice<L> slice = group.slice_of(row, 0);
  const Elements<L> logits = load<Access::anchor>(p.logits, slice, -INFINITY);
  group.prefetch_ahead(slice, p.logits);
  const Label label(p, row.at);
  const bool stores_loss = stores_loss_in_place(group, row, slice, label);
  const float target_value = stores_loss ? target_logit(p, row.at, label) : 0;
  OnlineSoftmax local;
  const Floats<L> exps = local.add(logits);
  const OnlineSoftmax total = group.all_reduce(local);

  LogitGradient gradient(p, label, RowSummary::of({total}, p, label), 1);
  gradient.normalise_by(total);
  const float scale = gradient.unsmoothed(local.max, false);
  if (label.counts) {
    store<Access::anchor>(slice.map([&](int i) { return exps[i] * scale; }), p.logits, slice);
  } else {
    store<Access::anchor>(Elements<L>{}, p.logits, slice);
  }
  if (!stores_loss) return;
  store_row_loss({total}, target_value, p, label, losses, row.at);
  if (label.counts && label.index >= 0) {
    using T = typename L::Element;
    p.logits.at<T>(row.at.outer, row.at.head)[label.index] =
        T(gradient.unsmoothed(target_value, true));
  }
}

template <typename L>
auto streaming_kernel(const LossProblem& p) {
  return is_plain(p) ? cross_entropy_kernel<L, kHasPlainLoss<L>> : cross_entropy_kernel<L, false>;
}

template <typename L>
auto in_place_kernel(const LossProblem& p) {
  if constexpr (kHasPlainLoss<L>) {
    if (is_plain(p)) return cross_entropy_in_place_plain_kernel<L>;
  }
  return cross_entropy_in_place_kernel<L>;
}

// Writes the divisors and, if the rows' `losses` are given, their total.
void launch_loss_sum(const LossProblem& problem, const Rows& losses, const Context& context);

template <Tier kTier>
void launch_rows(const LossProblem& p, const RowConfig& config, const Context& context) {
  const bool reduces = p.reduction != Reduction::none;
  Rows losses = p.loss;
  if (reduces) {
    losses.data = LossWorkspace(p, context.workspace).row_losses;
    losses.stride[0] = p.shape.heads;
    losses.stride[1] = 1;
  }
  if (!p.shape.empty()) {
    const auto run = [&](auto kernel) {
      launch(kernel, launch_shape(config, p.shape.rows), context, p, config, losses);
    };
    if (p.writes_gradient) {
      launch_loss_sum(p, {}, context);
      dispatch_reduce_layout<kTier>(config, [&]<typename L>(L) {
        // Float16 logits never get their gradient early.
        if constexpr (!std::is_same_v<typename L::Element, fp16>) run(in_place_kernel<L>(p));
      });
    } else {
      dispatch_layout<kTier>(config, [&]<typename L>(L) { run(streaming_kernel<L>(p)); });
    }
  }
  launch_loss_sum(p, losses, context);
}

}  // namespace merganser::rowwise
