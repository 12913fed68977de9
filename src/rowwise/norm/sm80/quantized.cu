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
  Elements<L> x = load(p.x, slice);
  group.prefetch_ahead(slice, p.x, p.residual);
  prefetch(p.gate, slice);
  if (group.index() < kWeightPrefetchGroups) {
    prefetch<Access::weight>(p.weight, slice);
    prefetch<Access::weight>(p.bias, slice);
  }
  if (p.residual) add_residual(x, p, slice);

  const MomentReducer<false, false> reducer(p.shape);
  Sums<1> totals;
  reducer.add(totals, x, x, slice);
  x.pin();
  const auto moments = reducer.moments(group.all_reduce(totals));
  const float factor = moments.inverse_deviation(p.eps);

  Largest largest[L::kVectors];
  slice.for_each_part([&]<typename P>(const ThreadSlice<P>& part) {
    const Elements<P> elements = x.get(part);
    Floats<P> y;
    with_scales(p, part, [&](const auto& scales) {
      y = part.map([&](int i) { return moments.normalised(elements[i], factor) * scales[i]; });
    });
    if (p.bias) add_bias(y, p, part);
    if (p.gate) apply_gate(y, p, part);
    dispatch_operand<L>(p.out, [&]<typename T>(std::type_identity<T>) {
      x.set(part, y.template as<T>().template as<typename L::Element>());
    });
    if (part.has_vector(0)) largest[part.vector_index] = Largest::of(x.vectors[part.vector_index]);
  });

  const Quantized& quantized = p.quantized;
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
    store_quantized(x.vectors[v], quantizer, quantized, row.at, slice.vector_column(v),
                    row.columns);
  }
}

}  // namespace

void launch_fused(const QuantizedNormProblem& p, const RowConfig& config, const Context& context) {
  dispatch_layout<Tier::sm80>(config, [&]<typename L>(L) {
    if constexpr (L::kRegular)
      launch(quantized_rms_kernel<L>, launch_shape(config, p.shape.rows), context, p, config);
  });
}

}  // namespace merganser::rowwise
