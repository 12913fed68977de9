#pragma once

#include "rowwise/cross_entropy/loss.cuh"
#include "rowwise/team.cuh"

namespace merganser::rowwise {

// The loss needs no row in registers: a team streams through it, in as many passes as it takes.
template <typename L, bool kPlain>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_kernel(const __grid_constant__ LossProblem p, const __grid_constant__ Teams teams,
                         const Rows losses) {
  Team<L> team(teams, p.shape);
  TeamRow row = team.row(p.logits);
  const bool reports = row.exists() && team.leads();
  const Label label(p, row.at);
  if (!label.counts) row.columns = 0;

  std::conditional_t<kPlain, Exponentials, LogitSums> sums;
#pragma unroll 1
  for (int pass = 0; pass < teams.passes; ++pass) {
    const Share<L> share = team.share(row, pass);
    const Held<L> logits = load<Kind::anchor>(p.logits, share, -INFINITY);
    if constexpr (kPlain) {
      sums.add(logits);
    } else {
      sums.add(logits, p, share);
    }
  }
  const float of_target = reports ? target_logit(p, row.at, label) : 0;
  sums = team.sum(sums);
  if (reports) report_row({sums}, of_target, p, label, losses, row.at);
}

// In place, only the thread that will overwrite the target's logit may read it.
template <typename L>
__device__ bool reports_in_place(const Team<L>& team, const TeamRow& row, const Share<L>& share,
                                 Label label) {
  return label.index >= 0 ? share.has_column(label.index) : row.exists() && team.leads();
}

// Keeps the row, and replaces it by its gradient. The divisors must be known already.
template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    cross_entropy_in_place_kernel(const __grid_constant__ LossProblem p,
                                  const __grid_constant__ Teams teams, const Rows losses) {
  Team<L> team(teams, p.shape);
  const TeamRow row = team.row(p.logits);
  Held<L> logits;
  team.reduce(
      row,
      [&](const Share<L>& share) {
        logits = load<Kind::anchor>(p.logits, share, -INFINITY);
        team.prefetch_ahead(share, p.logits);
        LogitSums sums;
        sums.add(logits, p, share);
        return sums;
      },
      [&](const Share<L>& share, const LogitSums& sums) {
        const Label label(p, share.at);
        if (reports_in_place(team, row, share, label))
          report_row(sums, target_logit(p, share.at, label), p, label, losses, share.at);
        logits.pin();
        LogitGradient gradient(p, label, RowSummary::of(sums, p, label), 1);
        gradient.normalise_by(sums.exponentials);
        gradient.emit(logits, p.logits, share);
      });
}

// With no options, that is a scaled softmax, in which one element is then put right.
template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_in_place_plain_kernel(const __grid_constant__ LossProblem p,
                                        const __grid_constant__ Teams teams, const Rows losses) {
  Team<L> team(teams, p.shape);
  const TeamRow row = team.row(p.logits);
  const Share<L> share = team.share(row, 0);
  const Held<L> logits = load<Kind::anchor>(p.logits, share, -INFINITY);
  team.prefetch_ahead(share, p.logits);
  const Label label(p, row.at);
  const bool reports = reports_in_place(team, row, share, label);
  const float of_target = reports ? target_logit(p, row.at, label) : 0;
  Exponentials own;
  const Floats<L> exponentials = own.add(logits);
  const Exponentials total = team.sum(own);

  LogitGradient gradient(p, label, RowSummary::of({total}, p, label), 1);
  gradient.normalise_by(total);
  const float scale = gradient.unsmoothed(own.largest, false);
  if (label.counts) {
    store<Kind::anchor>(share.map([&](int i) { return exponentials[i] * scale; }), p.logits, share);
  } else {
    store<Kind::anchor>(Held<L>{}, p.logits, share);
  }
  if (!reports) return;
  report_row({total}, of_target, p, label, losses, row.at);
  if (label.counts && label.index >= 0) {
    using T = typename L::Held;
    p.logits.at<T>(row.at.outer, row.at.head)[label.index] =
        T(gradient.unsmoothed(of_target, true));
  }
}

template <typename L>
auto streaming_kernel(const LossProblem& p) {
  return is_plain(p) ? cross_entropy_kernel<L, L::kHasPlainPaths> : cross_entropy_kernel<L, false>;
}

template <typename L>
auto in_place_kernel(const LossProblem& p) {
  if constexpr (L::kHasPlainPaths) {
    if (is_plain(p)) return cross_entropy_in_place_plain_kernel<L>;
  }
  return cross_entropy_in_place_kernel<L>;
}

// Writes the divisors and, if the rows' `losses` are given, their total.
void launch_loss_sum(const LossProblem& problem, const Rows& losses, const Context& context);

template <Tier kTier>
void launch_rows(const LossProblem& p, const Teams& teams, const Context& context) {
  const bool reduces = p.reduction != Reduction::none;
  Rows losses = p.loss;
  if (reduces) {
    losses.data = static_cast<std::byte*>(context.workspace) + kRowLossesOffset;
    losses.stride[0] = p.shape.heads;
    losses.stride[1] = 1;
  }
  if (!p.shape.empty()) {
    const auto run = [&](auto kernel) {
      launch(kernel, launch_shape(teams, p.shape.rows), context, p, teams, losses);
    };
    if (p.writes_gradient) {
      launch_loss_sum(p, {}, context);
      dispatch_holding_layout<kTier>(teams, [&]<typename L>(L) {
        // Float16 logits never get their gradient early.
        if constexpr (!std::is_same_v<typename L::Held, fp16>) run(in_place_kernel<L>(p));
      });
    } else {
      dispatch_layout<kTier>(teams, [&]<typename L>(L) { run(streaming_kernel<L>(p)); });
    }
  }
  launch_loss_sum(p, losses, context);
}

}  // namespace merganser::rowwise
