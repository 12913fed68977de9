#pragma once

#include "device/dependent_launch.cuh"
#include "rowwise/common/row_group.cuh"
#include "rowwise/norm/moments.cuh"

namespace merganser::rowwise {

// Adds the residual to x, rounded as it is stored: that is all that the backward pass will see.
template <typename L>
__device__ void add_residual(Elements<L>& x, const NormProblem& p, const ThreadSlice<L>& slice) {
  const Elements<L> residual = load(p.residual, slice);
  dispatch_operand<L>(p.residual_out, [&]<typename T>(std::type_identity<T>) {
    const auto sum = Fragment<T, L>::from([&](int i) { return x[i] + residual[i]; });
    store_as<T>(sum, p.residual_out, slice);
    x = sum.template as<typename L::Element>();
  });
}

// Loads a slice of x, with its residual added.
template <bool kChained, typename L>
__device__ Elements<L> load_input(const NormProblem& p, const RowGroup<L>& group,
                                  const ThreadSlice<L>& slice) {
  // The first groups prefetch the weights into L2, or they would wait for DRAM a second time.
  const auto prefetch_weights = [&] {
    constexpr unsigned kWeightPrefetchGroups = 32;
    if (group.index() >= kWeightPrefetchGroups) return;
    prefetch<Access::weight>(p.weight, slice);
    prefetch<Access::weight>(p.bias, slice);
  };
  if constexpr (kChained) {
    allow_dependent_launch();
    prefetch_weights();
    wait_for_previous_kernel();
  }
  Elements<L> x = load(p.x, slice);
  group.prefetch_ahead(slice, p.x, p.residual);
  prefetch(p.gate, slice);
  if constexpr (!kChained) prefetch_weights();
  if (p.residual) add_residual(x, p, slice);
  return x;
}

template <typename L, bool kCentred, bool kChained = false>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    norm_kernel(const __grid_constant__ NormProblem p, const __grid_constant__ RowConfig config) {
  RowGroup<L> group(config, p.shape);
  const GroupRow row = group.row(p.out);
  MomentReducer<kCentred, false> reducer(p.shape);
  Elements<L> x;

  const auto load_row = [&](const ThreadSlice<L>& slice) {
    x = load_input<kChained>(p, group, slice);
  };
  const auto reduce_local = [&](const ThreadSlice<L>& slice) {
    typename decltype(reducer)::Totals totals;
    reducer.add(totals, x, x, slice);
    x.pin();
    return totals;
  };
  const auto epilogue = [&](const ThreadSlice<L>& slice, const auto& totals) {
    const auto moments = reducer.moments(totals);
    const float factor = moments.inverse_deviation(p.eps);
    const auto scaled = [&]<typename P>(const Elements<P>& elements, const Floats<P>& scales) {
      return Floats<P>::from(
          [&](int i) { return moments.normalised(elements[i], factor) * scales[i]; });
    };
    if (L::kHasPlainPaths && !p.bias && !p.gate) {
      with_scales(p, slice, [&](const auto& scales) {
        store<Access::anchor>(scaled(x, scales), p.out, slice);
      });
    } else {
      slice.for_each_part([&]<typename P>(const ThreadSlice<P>& part) {
        Floats<P> y;
        with_scales(p, part, [&](const auto& scales) { y = scaled(x.get(part), scales); });
        if (p.bias) add_bias(y, p, part);
        if (p.gate) apply_gate(y, p, part);
        store<Access::anchor>(y, p.out, part);
      });
    }
    if (p.inverse_deviation && row.exists() && group.is_leader()) {
      row_scalar(p.inverse_deviation, slice.at) = factor;
      row_scalar(p.mean, slice.at) = moments.pivot + moments.offset;
    }
  };
  group.reduce(
      row, load_row, reduce_local, [&](const auto& totals) { return reducer.accept(totals); },
      epilogue);
}

// For regular rows that a block holds.
void launch_chained(const NormProblem& problem, const RowConfig& config, const Context& context);

template <Tier kTier>
void launch_rows(const NormProblem& p, const RowConfig& config, const Context& context) {
  if (p.shape.empty()) return;
  // Many small blocks take over a third longer as a chained kernel.
  constexpr int kMostChainedRows = 2048;
  if (config.regular && config.blocks * config.passes == 1 && p.shape.rows <= kMostChainedRows)
    return launch_chained(p, config, context);
  dispatch_reduce_layout<kTier>(config, [&]<typename L>(L) {
    launch(p.centred ? norm_kernel<L, true> : norm_kernel<L, false>,
           launch_shape(config, p.shape.rows), context, p, config);
  });
}

}  // namespace merganser::rowwise
