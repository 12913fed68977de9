#include "attention/dense/repair/sweep.cuh"

// Computes again the strips of the output that a hidden value may have spoilt. Values play no part
// in lse.
namespace merganser::attention::dense {
namespace repair {
namespace {

template <typename T>
__device__ __forceinline__ void attend(const ForwardProblem& p, const Assignment& assignment) {
  const View<4> no_grad_out;
  const Sweep<T, Rows::queries> sweep(p, no_grad_out, assignment);
  const Work& work = sweep.work();
  const Unit unit = p.scoring.unit();
#pragma unroll 1
  for (int column = 0; column < p.value_size; column += kSummed) {
    OnlineSoftmax softmax;
    Sums sums{};
    sweep.for_each_step(EveryStep{}, [&](const Step& /*step*/, Scores& logits) {
      PackedTile<T> seen[kWidth / kTile];
      mark_seen(seen, logits);
      scale_rows(sums, softmax.update(logits, unit));
      sweep.add_product(sums, logits, seen, true, column);
    });
    scale_rows(sums, softmax.finish(unit, sink_of(p.scoring, work.band, assignment.head)).factors);
    sweep.store(sums,
                Head<T>(p.out, work.batch, assignment.head, p.value_size).from_column(column));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_output_kernel(const __grid_constant__ ForwardProblem p, unsigned items) {
  const auto at = [&](unsigned item) {
    return assignment_of(p.masks, Rows::queries, kHeight, p.heads, item);
  };
  const auto need_of = [&](unsigned item) {
    const auto [head, strip] = at(item);
    const Head<T> out(p.out, p.masks.batch_of(strip), head, p.value_size);
    return !strip.own.empty() && has_spoilt_column(out, strip.own) ? Need::everything
                                                                   : Need::nothing;
  };
  for_each_suspect(items, need_of, [&](unsigned item, Need /*need*/) { attend<T>(p, at(item)); });
}

void launch(const ForwardProblem& problem, const Context& context) {
  const unsigned items = 1U * problem.heads * problem.masks.strips(Rows::queries, kHeight);
  if (items == 0 || !problem.hides_non_finite()) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_output_kernel<T>,
                   {blocks_for(items, context), kThreads, sizeof(Storage<T>)}, context, problem,
                   items);
  });
}

}  // namespace
}  // namespace repair

void finish_output(const ForwardProblem& problem, const Context& context) {
  repair::launch(problem, context);
  mark_bad_boundaries(problem, context);
}

}  // namespace merganser::attention::dense
