#pragma once

#include "rowwise/common/row_group.cuh"
#include "rowwise/common/smem_accumulator.cuh"
#include "rowwise/norm/moments.cuh"
#include "rowwise/norm/splits.h"

// The backward kernel is persistent. A thread keeps its columns from row to row, so it accumulates
// their weight gradients by itself. The row's statistics are recomputed rather than saved: they
// cost no extra read and no extra reduction.
namespace merganser::rowwise {

// The gradient of a weight or bias, accumulated over a split's rows.
template <typename L>
class WeightGradAccumulator {
 public:
  __device__ WeightGradAccumulator(const Rows& partials, int index)
      : partials_(partials), index_(index), acc_(index) {
    if (partials_) acc_.clear();
  }

  __device__ void add(const auto& values, const auto& part) const {
    if (partials_) acc_.add(values, part);
  }

  // Reduces the block's accumulators into the split's partial sums, which it overwrites unless
  // `accumulate` is set.
  __device__ void flush(const ThreadSlice<L>& partial_row, bool accumulate) const {
    if (!partials_) return;
#pragma unroll 1
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
      __syncthreads();
      const SmemAccumulator<L> other(index_, half * blockDim.x);
      if (threadIdx.y < half)
        partial_row.for_each_part([&](const auto& part) { acc_.add(other.load(part), part); });
    }
    if (threadIdx.y != 0) return;
    if (L::kMultiPass && accumulate) acc_.add(load_as<float>(partials_, partial_row), partial_row);
    store_as<float>(acc_.load(partial_row), partials_, partial_row);
    acc_.clear();
  }

 private:
  const Rows& partials_;
  int index_;
  SmemAccumulator<L> acc_;
};

// What a thread keeps from row to row, and its steps in each.
template <typename L, bool kCentred>
class NormBackwardThread {
 public:
  using Reducer = MomentReducer<kCentred, true>;
  // Software pipelining: the next row loads into each part's registers as they come free.
  static constexpr bool kPipelined = !L::kMultiPass;

  __device__ NormBackwardThread(const NormBackwardProblem& p, const PartialSums& partials)
      : p_(p), weight_acc_(partials.weight, 1), bias_acc_(partials.bias, partials.weight ? 2 : 1) {}

  __device__ void load_row(const ThreadSlice<L>& slice) {
    x_ = load(p_.x, slice);
    grad_out_ = load(p_.grad_out, slice);
  }

  __device__ void load_scales(const ThreadSlice<L>& slice) const {
    with_scales(p_, slice, [&](const Floats<L>& values) { scales_.store(values, slice); });
  }

  __device__ Reducer::Totals reduce_local(const Reducer& reducer, const ThreadSlice<L>& slice) {
    typename Reducer::Totals totals;
    for_each_part(slice, [&](const auto& part, bool plain) {
      auto grad = grad_out_.get(part).template as<float>();
      if (!plain && p_.gate) apply_gate(grad, p_, part);
      const auto scale = scales_.load(part);
      reducer.add(totals, x_.get(part), part.map([&](int i) { return grad[i] * scale[i]; }), part);
    });
    x_.pin();
    grad_out_.pin();
    return totals;
  }

  // `factor` is the inverse deviation.
  __device__ void epilogue(const Moments<kCentred>& moments, float factor,
                           const ThreadSlice<L>& slice, const GroupRow& next) {
    const float along_x = moments.covariance * factor;
    for_each_part(slice, [&](const auto& part, bool plain) {
      const auto normalised =
          part.map([&](int i) { return moments.normalised(x_.get(part)[i], factor); });
      const auto scale = scales_.load(part);
      auto grad = grad_out_.get(part).template as<float>();
      if (!plain && p_.gate)
        gate_backward(grad, part.map([&](int i) { return normalised[i] * scale[i]; }), part);
      if constexpr (kPipelined) {
        x_.set(part, load(p_.x, part.in_row(next)));
        grad_out_.set(part, load(p_.grad_out, part.in_row(next)));
      }
      weight_acc_.add(part.map([&](int i) { return grad[i] * normalised[i]; }), part);
      bias_acc_.add(grad, part);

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

  __device__ void flush(const ThreadSlice<L>& partial_row, bool accumulate) const {
    weight_acc_.flush(partial_row, accumulate);
    bias_acc_.flush(partial_row, accumulate);
  }

 private:
  // Calls visit(part, plain), where `plain` rules out a gate and a second copy of grad_x.
  __device__ void for_each_part(const ThreadSlice<L>& slice, auto visit) const {
    if (L::kHasPlainPaths && !p_.gate && !p_.grad_residual)
      return slice.for_each_part([&](const auto& part) { visit(part, true); });
    slice.for_each_part([&](const auto& part) { visit(part, false); });
  }

  // Writes the gate's gradient, and takes `grad` back through the gate. `y` lacks the bias.
  template <typename P>
  __device__ void gate_backward(Floats<P>& grad, Floats<P> y, const ThreadSlice<P>& part) const {
    const Elements<P> gate = load(p_.gate, part);
    if (p_.bias) add_bias(y, p_, part);
    const auto activated = [&](int i) { return GateValue(gate[i], p_.activation); };
    y = part.map([&](int i) { return grad[i] * y[i] * activated(i).slope; });
    grad = part.map([&](int i) { return grad[i] * activated(i).value; });
    store(y, p_.grad_gate, part);
  }

  const NormBackwardProblem& p_;
  SmemAccumulator<L> scales_{0};
  WeightGradAccumulator<L> weight_acc_, bias_acc_;
  Elements<L> x_, grad_out_;
};

template <typename L, bool kCentred>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardProblem p,
                         const __grid_constant__ RowConfig config,
                         const __grid_constant__ PartialSums partials) {
  using Thread = NormBackwardThread<L, kCentred>;
  RowGroup<L> group(config, p.shape);
  Thread thread(p, partials);
  const unsigned split = group.cluster_index();
  const unsigned offset = threadIdx.y * partials.splits;  // of this group's rows from its block's
  const unsigned stride = blockDim.y * partials.splits;
  // That of the split's first row, so that a column always belongs to the same thread.
  const int misalignment = group.row(p.grad_x, split).misalignment;
  // Then a thread has other columns in each pass, and cannot keep their weights or accumulators.
  const bool multi_pass = L::kMultiPass && config.passes > 1;

  const ThreadSlice<L> first =
      group.slice_of(group.row_with_misalignment(misalignment, split + offset), 0);
  if constexpr (Thread::kPipelined) thread.load_row(first);
  thread.load_scales(first);

#pragma unroll 1
  for (unsigned block_row = split; block_row < p.shape.rows; block_row += stride) {
    const GroupRow row = group.row_with_misalignment(misalignment, block_row + offset);
    const unsigned next = block_row + offset + stride;
    typename Thread::Reducer reducer(p.shape);
    group.reduce(
        row,
        [&](const ThreadSlice<L>& slice) {
          if (multi_pass) thread.load_scales(slice);
          if constexpr (!Thread::kPipelined) thread.load_row(slice);
          prefetch(p.grad_residual_out, slice);
          if (multi_pass) return;
          group.prefetch_row(next, slice, p.gate);
          // With more bytes than this ahead, L2 would evict them before they are read.
          if (sizeof(typename L::Element) == 2 && !p.gate && !p.grad_residual_out)
            group.prefetch_row(next, slice, p.x, p.grad_out);
        },
        [&](const ThreadSlice<L>& slice) { return thread.reduce_local(reducer, slice); },
        [&](const auto& totals) { return reducer.accept(totals); },
        [&](const ThreadSlice<L>& slice, const auto& totals) {
          const auto moments = reducer.moments(totals);
          const float factor = p.inverse_deviation ? row_scalar(p.inverse_deviation, slice.at)
                                                   : moments.inverse_deviation(p.eps);
          thread.epilogue(moments, row.exists() ? factor : 0, slice,
                          group.row_with_misalignment(misalignment, next));
          if (multi_pass || block_row + stride >= p.shape.rows)
            thread.flush(slice.in_row(RowIndex{.outer = split, .head = 0}),
                         multi_pass && block_row != split);
        });
  }
}

template <Tier kTier>
void launch_rows(const NormBackwardProblem& p, const RowConfig& config, const Context& context) {
  PartialSums partials{};
  if (!p.shape.empty()) {
    dispatch_reduce_layout<kTier>(config, [&]<typename L>(L) {
      const auto kernel =
          p.centred ? norm_backward_kernel<L, true> : norm_backward_kernel<L, false>;
      LaunchShape shape = launch_shape(config, 1, p.smem_accumulators());
      partials = plan_partial_sums(p, config, resident_clusters(kernel, shape, context),
                                   context.workspace);
      shape.blocks.x *= partials.splits;
      launch(kernel, shape, context, p, config, partials);
    });
  }
  launch_weight_sum(partials.weight, partials.splits, p.grad_weight, p.weight_rows, p.shape.columns,
                    context);
  launch_weight_sum(partials.bias, partials.splits, p.grad_bias, p.bias_rows, p.shape.columns,
                    context);
}

}  // namespace merganser::rowwise
