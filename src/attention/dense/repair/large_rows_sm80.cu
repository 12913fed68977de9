#include "attention/dense/repair/sweep.cuh"
#include "attention/dense/repair/terms.cuh"

// Finds the QueryTerms of the queries whose lse is too large to hold the log of their sum.
namespace merganser::attention::dense {
namespace repair {
namespace {

// Returns what this lane adds to the sink's gradient.
template <typename T>
__device__ __forceinline__ float renormalise(const BackwardProblem& p, const RowTerms& terms,
                                             const Assignment& assignment) {
  const Sweep<T, Rows::queries> sweep(p, p.grad_out, assignment);
  const Work& work = sweep.work();
  const int head = assignment.head;
  const Unit unit = p.scoring.unit();
  OnlineSoftmax softmax;
  // Of weight * grad_p. The rounded output would leave a row's gradients not summing to zero.
  RowValues sums{};
  sweep.for_each_step(EveryStep{}, [&](const Step& /*step*/, Scores& logits) {
    Scores grad_p[1]{};
    sweep.add_grad_p(grad_p);
#pragma unroll
    for (int t = 0; t < kWidth / kTile; ++t) {
      grad_p[0][t] = Tile::from([&](int half, int slot) {
        return logits[t](half, slot) == -INFINITY ? 0 : grad_p[0][t](half, slot);
      });
    }
    const RowValues factors = softmax.update(logits, unit);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums.x[half] *= factors.x[half];
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i)
        sums.x[half] += logits[i / 4](half, i % 4) * grad_p[0][i / 4](half, i % 4);
    }
  });

  const float sink = sink_of(p.scoring, work.band, head);
  const OnlineSoftmax::Result result = softmax.finish(unit, sink);
  const SequenceTerms sequence(p, terms, work);
  float sink_share = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = result.factors.x[half];
    float row_sum = device::quad_sum(sums.x[half]) * factor;
    const int query = sweep.row(half);
    if (device::tile_column(0) != 0 || !sequence.is_large(head, query)) continue;
    if (p.grad_lse) row_sum -= device::load_float(p.grad_lse, work.batch, head, query);
    QueryTerms::of_large_row(p, work.batch, query, head) = {softmax.subtrahend(half),
                                                            -log2f(factor), row_sum};
    const float peak = result.peak.x[half];
    if (sink > -INFINITY)
      sink_share -= (sink == peak ? 1 : expf(sink - peak)) / result.total.x[half] * row_sum;
  }
  return sink_share;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_large_rows_kernel(const __grid_constant__ BackwardProblem p,
                                       const __grid_constant__ RowTerms terms, unsigned items) {
  __shared__ float sink_shares[kThreads];
  const auto summary = [&](unsigned item) -> StripSummary& {
    return terms.summaries[item % p.heads * terms.strips + item / p.heads];
  };
  const auto need_of = [&](unsigned item) {
    return summary(item).has_large_rows() ? Need::large_rows : Need::nothing;
  };
  for_each_suspect(items, need_of, [&](unsigned item, Need /*need*/) {
    const auto [head, strip] = assignment_of(p.masks, Rows::queries, terms.height, p.heads, item);
    float share = 0;
#pragma unroll 1
    for (int first = strip.first; first < strip.own.end; first += kHeight) {
      const Range own = strip.own & Range{first, first + kHeight};
      if (!own.empty()) share += renormalise<T>(p, terms, {head, {strip.sequence, first, own}});
    }
    if (!p.grad_sinks) return;
    // The next strip's first barrier keeps these until they are read.
    sink_shares[threadIdx.x] = share;
    __syncthreads();
    if (threadIdx.x != 0) return;
    float total = summary(item).sink_share();
#pragma unroll 1
    for (const float part : sink_shares) total += part;
    summary(item) = {total, true};
  });
}

}  // namespace
}  // namespace repair

void renormalise_large_rows(const BackwardProblem& problem, const RowTerms& terms,
                            const Context& context) {
  using namespace repair;
  const unsigned items = 1U * problem.heads * terms.strips;
  if (items == 0) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_large_rows_kernel<T>,
                   {blocks_for(items, context), kThreads, sizeof(Storage<T>)}, context, problem,
                   terms, items);
  });
}

}  // namespace merganser::attention::dense
