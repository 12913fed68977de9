#pragma once

#include "rowwise/norm/groups.h"
#include "rowwise/norm/moments.cuh"
#include "rowwise/norm/weight_sums.cuh"
#include "rowwise/team.cuh"

// A thread keeps its columns from row to row, so it can sum their weights' gradients by itself. The
// row's statistics are found again rather than saved: they cost no extra read, and no extra
// exchange.
namespace merganser::rowwise {

// What a thread keeps from row to row, and its steps in each.
template <typename L, bool kCentred>
class NormBackwardThread {
 public:
  using Finder = MomentFinder<kCentred, true>;
  // The next row takes over each part's registers as they come free.
  static constexpr bool kLoadsAhead = !L::kTakesPasses;

  __device__ NormBackwardThread(const NormBackwardProblem& p, const PartialSums& partials)
      : p_(p),
        weight_sums_(partials.weight, 1),
        bias_sums_(partials.bias, partials.weight ? 2 : 1) {}

  __device__ void load_row(const Share<L>& share) {
    x_ = load(p_.x, share);
    grad_out_ = load(p_.grad_out, share);
  }

  __device__ void load_scales(const Share<L>& share) const {
    with_scales(p_, share, [&](const Floats<L>& values) { scales_.store(values, share); });
  }

  __device__ Finder::Totals measure(const Finder& finder, const Share<L>& share) {
    typename Finder::Totals totals;
    for_each_part(share, [&](const auto& part, bool plain) {
      auto grad = grad_out_.of(part).template as<float>();
      if (!plain && p_.gate) apply_gate(grad, p_, part);
      const auto scale = scales_.load(part);
      finder.add(totals, x_.of(part), part.map([&](int i) { return grad[i] * scale[i]; }), part);
    });
    x_.pin();
    grad_out_.pin();
    return totals;
  }

  // `factor` is the inverse deviation.
  __device__ void emit(const Moments<kCentred>& moments, float factor, const Share<L>& share,
                       const TeamRow& next) {
    const float along_x = moments.covariance * factor;
    for_each_part(share, [&](const auto& part, bool plain) {
      const auto normalised =
          part.map([&](int i) { return moments.normalised(x_.of(part)[i], factor); });
      const auto scale = scales_.load(part);
      auto grad = grad_out_.of(part).template as<float>();
      if (!plain && p_.gate)
        pass_gate(grad, part.map([&](int i) { return normalised[i] * scale[i]; }), part);
      if constexpr (kLoadsAhead) {
        x_.set(part, load(p_.x, part.in_row(next)));
        grad_out_.set(part, load(p_.grad_out, part.in_row(next)));
      }
      weight_sums_.add(part.map([&](int i) { return grad[i] * normalised[i]; }), part);
      bias_sums_.add(grad, part);

      grad = part.map([&](int i) {
        return factor * (grad[i] * scale[i] - moments.mean_of_y - normalised[i] * along_x);
      });
      if (p_.grad_residual_out) {
        const auto through = load(p_.grad_residual_out, part);
        grad = part.map([&](int i) { return grad[i] + through[i]; });
      }
      store(grad, p_.grad_x, part);
      if (!plain && p_.grad_residual) store(grad, p_.grad_residual, part);
    });
  }

  __device__ void flush(const Share<L>& slots, bool begun) const {
    weight_sums_.flush(slots, begun);
    bias_sums_.flush(slots, begun);
  }

 private:
  // Calls visit(part, plain), where `plain` rules out a gate and a second copy of grad_x.
  __device__ void for_each_part(const Share<L>& share, auto visit) const {
    if (L::kHasPlainPaths && !p_.gate && !p_.grad_residual)
      return share.for_each_part([&](const auto& part) { visit(part, true); });
    share.for_each_part([&](const auto& part) { visit(part, false); });
  }

  // Writes the gate's gradient, and takes `grad` back through the gate. `y` lacks the bias.
  template <typename P>
  __device__ void pass_gate(Floats<P>& grad, Floats<P> y, const Share<P>& part) const {
    const Held<P> gate = load(p_.gate, part);
    if (p_.bias) add_bias(y, p_, part);
    const auto activated = [&](int i) { return Activated(gate[i], p_.activation); };
    y = part.map([&](int i) { return grad[i] * y[i] * activated(i).slope; });
    grad = part.map([&](int i) { return grad[i] * activated(i).value; });
    store(y, p_.grad_gate, part);
  }

  const NormBackwardProblem& p_;
  Stash<L> scales_{0};
  WeightSums<L> weight_sums_, bias_sums_;
  Held<L> x_, grad_out_;
};

template <typename L, bool kCentred>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardProblem p,
                         const __grid_constant__ Teams teams,
                         const __grid_constant__ PartialSums partials) {
  using Thread = NormBackwardThread<L, kCentred>;
  Team<L> team(teams, p.shape);
  Thread thread(p, partials);
  const unsigned group = team.group();
  const unsigned offset = threadIdx.y * partials.groups;  // of this team's rows from its block's
  const unsigned stride = blockDim.y * partials.groups;
  // That of the group's first row, so that a column always belongs to the same thread.
  const int phase = team.row(p.grad_x, group).phase;
  // Then a thread has other columns in each pass, and cannot keep their weights or sums.
  const bool in_passes = L::kTakesPasses && teams.passes > 1;

  const Share<L> first = team.share(team.row_at_phase(phase, group + offset), 0);
  if constexpr (Thread::kLoadsAhead) thread.load_row(first);
  thread.load_scales(first);

#pragma unroll 1
  for (unsigned lead = group; lead < p.shape.rows; lead += stride) {
    const TeamRow row = team.row_at_phase(phase, lead + offset);
    const unsigned next = lead + offset + stride;
    typename Thread::Finder finder(p.shape);
    team.reduce(
        row,
        [&](const Share<L>& share) {
          if (in_passes) thread.load_scales(share);
          if constexpr (!Thread::kLoadsAhead) thread.load_row(share);
          prefetch(p.grad_residual_out, share);
          if (in_passes) return;
          team.prefetch_row(next, share, p.gate);
          // With more bytes than this ahead, L2 would evict them before they are read.
          if (sizeof(typename L::Held) == 2 && !p.gate && !p.grad_residual_out)
            team.prefetch_row(next, share, p.x, p.grad_out);
        },
        [&](const Share<L>& share) { return thread.measure(finder, share); },
        [&](const auto& totals) { return finder.accept(totals); },
        [&](const Share<L>& share, const auto& totals) {
          const auto moments = finder.moments(totals);
          const float factor = p.inverse_deviation ? of_row(p.inverse_deviation, share.at)
                                                   : moments.inverse_deviation(p.eps);
          thread.emit(moments, row.exists() ? factor : 0, share, team.row_at_phase(phase, next));
          if (in_passes || lead + stride >= p.shape.rows)
            thread.flush(share.in_row(RowIndex{.outer = group, .head = 0}),
                         in_passes && lead != group);
        });
  }
}

template <Tier kTier>
void launch_rows(const NormBackwardProblem& p, const Teams& teams, const Context& context) {
  PartialSums partials{};
  if (!p.shape.empty()) {
    dispatch_holding_layout<kTier>(teams, [&]<typename L>(L) {
      const auto kernel =
          p.centred ? norm_backward_kernel<L, true> : norm_backward_kernel<L, false>;
      LaunchShape shape = launch_shape(teams, 1, p.stashes());
      partials =
          plan_partial_sums(p, teams, resident_clusters(kernel, shape, context), context.workspace);
      shape.blocks.x *= partials.groups;
      launch(kernel, shape, context, p, teams, partials);
    });
  }
  launch_weight_sum(partials.weight, partials.groups, p.grad_weight, p.weight_rows, p.shape.columns,
                    context);
  launch_weight_sum(partials.bias, partials.groups, p.grad_bias, p.bias_rows, p.shape.columns,
                    context);
}

}  // namespace merganser::rowwise
