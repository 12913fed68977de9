#include "device/dependent_launch.cuh"
#include "rowwise/gate/quantized.cuh"
#include "rowwise/norm/forward.cuh"
#include "rowwise/norm/quantized.h"

namespace merganser::rowwise {
namespace {

// Those of the groups that a thread's vectors lie in.
template <typename L>
__device__ void reduce_groups(Largest (&largest)[L::kVectors], int threads) {
#pragma unroll
  for (Largest& each : largest) each = warp_sum(each, min(threads, kGroupLanes));
  // With fewer lanes than that, a group goes on in their next vectors.
#pragma unroll
  for (int distance = 1; distance < L::kVectors; distance *= 2) {
    if (threads * distance >= kGroupLanes) break;
#pragma unroll
    for (int v = 0; v < L::kVectors; ++v) largest[v] = largest[v] + largest[v ^ distance];
  }
}

// The steps of norm_kernel for regular rows, with the quantiser in place of its stores.
template <typename L>
__global__ void __launch_bounds__(kMaxBlockThreads, resident_blocks<L>(2))
    quantized_rms_kernel(const __grid_constant__ QuantizedNormProblem p,
                         const __grid_constant__ RowConfig config) {
  RowGroup<L> group(config, p.shape);
  const GroupRow row = group.row(p.x);
  const ThreadSlice<L> slice = group.slice_of(row, 0);
  Elements<L> x = load_input<true>(p, group, slice);

  const MomentReducer<false, false> reducer(p.shape);
  Sums<1> totals;
  reducer.add(totals, x, x, slice);
  x.pin();
  const auto moments = reducer.moments(group.all_reduce(totals));
  const float factor = moments.inverse_deviation(p.eps);

  const auto scaled = [&]<typename P>(const Elements<P>& elements, const Floats<P>& scales) {
    return Floats<P>::from(
        [&](int i) { return moments.normalised(elements[i], factor) * scales[i]; });
  };
  if (L::kHasPlainPaths && !p.bias && !p.gate) {
    with_scales(p, slice, [&](const auto& scales) {
      x = scaled(x, scales).template as<typename L::Element>();
    });
  } else {
    slice.for_each_part([&]<typename P>(const ThreadSlice<P>& part) {
      Floats<P> y;
      with_scales(p, part, [&](const auto& scales) { y = scaled(x.get(part), scales); });
      if (p.bias) add_bias(y, p, part);
      if (p.gate) apply_gate(y, p, part);
      dispatch_operand<L>(p.out, [&]<typename T>(std::type_identity<T>) {
        x.set(part, y.template as<T>().template as<typename L::Element>());
      });
    });
  }
  Largest largest[L::kVectors];
#pragma unroll
  for (int v = 0; v < L::kVectors; ++v) {
    if (slice.has_vector(v)) largest[v] = Largest::of(x.vectors[v]);
  }

  const Quantized& quantized = p.quantized;
  const QuantizedRow to(quantized, row.at, row.columns);
  if constexpr (L::kVectors == kMaxVectors) {
    if (quantized.groups && config.threads >= kGroupLanes)
      return to.store_groups(x.vectors, largest, [&](int v) { return slice.vector_column(v); });
  }
  fp8::Quantizer quantizer(0);
  if (quantized.groups) {
    reduce_groups<L>(largest, config.threads);
  } else {
    Largest of_thread;
#pragma unroll
    for (const Largest each : largest) of_thread = of_thread + each;
    quantizer = quantized.quantizer(group.all_reduce(of_thread).bits);
  }
#pragma unroll
  for (int v = 0; v < L::kVectors; ++v) {
    if (quantized.groups) quantizer = quantized.quantizer(largest[v].bits);
    to.store(x.vectors[v], quantizer, slice.vector_column(v));
  }
}

}  // namespace

void launch_fused(const QuantizedNormProblem& p, const RowConfig& config, const Context& context) {
  dispatch_layout<Tier::sm80>(config, [&]<typename L>(L) {
    if constexpr (L::kRegular)
      launch_dependent(quantized_rms_kernel<L>, launch_shape(config, p.shape.rows), context, p,
                       config);
  });
}

}  // namespace merganser::rowwise
