#include "attention/dense/sm80/repair.cuh"

// Recomputes the row blocks of the output that a hidden NaN may have reached. Values play no part
// in lse.
namespace merganser::attention::dense::sm80 {
namespace {

template <typename T>
__device__ __forceinline__ void attend(const ForwardProblem& p, const TileCoord& tile) {
  const View<4> no_grad_out;
  const RepairLoop<T, Rows::queries> loop(p, no_grad_out, tile);
  const WorkTile& work = loop.work();
  const LogitUnit unit = p.scoring.unit();
#pragma unroll 1
  for (int column = 0; column < p.value_size; column += kAccColumns) {
    OnlineSoftmax softmax;
    RepairAcc acc{};
    loop.for_each_step(EveryStep{}, [&](const Step& /*step*/, RepairScores& logits) {
      OperandFragment<T> seen[kRepairN / kFragmentSize];
      mark_seen(seen, logits);
      scale_rows(acc, softmax.update(logits, unit));
      loop.accumulate(acc, logits, seen, true, column);
    });
    scale_rows(acc, softmax.finish(unit, sink_of(p.scoring, work.band, tile.head)).factors);
    loop.store(acc, HeadView<T>(p.out, work.batch, tile.head, p.value_size).from_column(column));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_output_kernel(const __grid_constant__ ForwardProblem p, unsigned items) {
  const auto at = [&](unsigned item) {
    return tile_of(p.masks, Rows::queries, kRepairM, p.heads, item);
  };
  const auto need_of = [&](unsigned item) {
    const auto [head, row_block] = at(item);
    const HeadView<T> out(p.out, p.masks.batch_of(row_block), head, p.value_size);
    return !row_block.own.empty() && has_non_finite_column(out, row_block.own) ? Need::everything
                                                                               : Need::nothing;
  };
  for_each_repair(items, need_of, [&](unsigned item, Need /*need*/) { attend<T>(p, at(item)); });
}

void launch(const ForwardProblem& problem, const Context& context) {
  const unsigned items = 1U * problem.heads * problem.masks.row_blocks(Rows::queries, kRepairM);
  if (items == 0 || !problem.hides_non_finite()) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_output_kernel<T>,
                   {blocks_for(items, context), kThreads, sizeof(RepairStorage<T>)}, context,
                   problem, items);
  });
}

}  // namespace

void finish_output(const ForwardProblem& problem, const Context& context) {
  launch(problem, context);
  mark_bad_boundaries(problem, context);
}

}  // namespace merganser::attention::dense::sm80
