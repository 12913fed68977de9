#include "attention/dense/sm80/repair.cuh"
#include "attention/dense_backward/sm80/query_terms.cuh"
#include "device/reduce.cuh"

// Recomputes the row blocks of one side's gradients that a hidden NaN may have reached, and adds
// what the main kernels left out for the queries with a large lse. A first kernel finds those
// queries' QueryTerms, for their lse is too large to hold the log of their sum.
namespace merganser::attention::dense_backward::sm80 {
namespace {

// Returns what this lane adds to the sink's gradient.
template <typename T>
__device__ __forceinline__ float renormalise(const BackwardProblem& p, const RowTerms& terms,
                                             const TileCoord& tile) {
  const RepairLoop<T, Rows::queries> loop(p, p.grad_out, tile);
  const WorkTile& work = loop.work();
  const int head = tile.head;
  const LogitUnit unit = p.scoring.unit();
  OnlineSoftmax softmax;
  // Of p * grad_p. The rounded output would leave a row's gradients not summing to zero.
  RowValues acc{};
  loop.for_each_step(EveryStep{}, [&](const Step& /*step*/, RepairScores& logits) {
    RepairScores grad_p[1]{};
    loop.add_grad_p(grad_p);
#pragma unroll
    for (int t = 0; t < kRepairN / kFragmentSize; ++t) {
      grad_p[0][t] = AccFragment::from([&](int half, int slot) {
        return logits[t](half, slot) == -INFINITY ? 0 : grad_p[0][t](half, slot);
      });
    }
    const RowValues factors = softmax.update(logits, unit);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      acc.x[half] *= factors.x[half];
#pragma unroll
      for (int i = 0; i < kRepairN / 4; ++i)
        acc.x[half] += logits[i / 4](half, i % 4) * grad_p[0][i / 4](half, i % 4);
    }
  });

  const float sink = sink_of(p.scoring, work.band, head);
  const OnlineSoftmax::Result result = softmax.finish(unit, sink);
  const SequenceTerms sequence(p, terms, work);
  float grad_sink = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = result.factors.x[half];
    float delta = device::quad_sum(acc.x[half]) * factor;
    const int query = loop.row(half);
    if (device::fragment_column(0) != 0 || !sequence.is_large(head, query)) continue;
    if (p.grad_lse) delta -= device::load_float(p.grad_lse, work.batch, head, query);
    QueryTerms::of_large_row(p, work.batch, query, head) = {softmax.row_max(half), -log2f(factor),
                                                            delta};
    const float peak = result.peak.x[half];
    if (sink > -INFINITY)
      grad_sink -= (sink == peak ? 1 : expf(sink - peak)) / result.total.x[half] * delta;
  }
  return grad_sink;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_large_rows_kernel(const __grid_constant__ BackwardProblem p,
                                       const __grid_constant__ RowTerms terms, unsigned items) {
  __shared__ float grad_sink_parts[kThreads];
  const auto summary = [&](unsigned item) -> RowBlockSummary& {
    return terms.summaries[item % p.heads * terms.row_blocks + item / p.heads];
  };
  const auto need_of = [&](unsigned item) {
    return summary(item).has_large_rows() ? Need::large_rows : Need::nothing;
  };
  for_each_repair(items, need_of, [&](unsigned item, Need /*need*/) {
    const auto [head, row_block] = tile_of(p.masks, Rows::queries, terms.height, p.heads, item);
    float grad_sink = 0;
#pragma unroll 1
    for (int first = row_block.first; first < row_block.own.end; first += kRepairM) {
      const Range own = row_block.own & Range{first, first + kRepairM};
      if (!own.empty())
        grad_sink += renormalise<T>(p, terms, {head, {row_block.sequence, first, own}});
    }
    if (!p.grad_sinks) return;
    // The next row block's first barrier keeps these until they are read.
    grad_sink_parts[threadIdx.x] = grad_sink;
    __syncthreads();
    if (threadIdx.x != 0) return;
    float total = summary(item).grad_sink();
#pragma unroll 1
    for (const float part : grad_sink_parts) total += part;
    summary(item) = {total, true};
  });
}

void renormalise_large_rows(const BackwardProblem& problem, const RowTerms& terms,
                            const Context& context) {
  const unsigned items = 1U * problem.heads * terms.row_blocks;
  if (items == 0) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_large_rows_kernel<T>,
                   {blocks_for(items, context), kThreads, sizeof(RepairStorage<T>)}, context,
                   problem, terms, items);
  });
}

template <typename T, Rows kRows>
class Repairer {
 public:
  __device__ Repairer(const BackwardProblem& p, const RowTerms& terms, const TileCoord& tile,
                      Need need)
      : p_(p),
        loop_(p, p.grad_out, tile),
        terms_(p, terms, loop_.work()),
        head_(tile.head),
        adds_(kOfKeys && need == Need::large_rows) {
    if constexpr (!kOfKeys) {
      // Now, for the first store writes over them.
#pragma unroll
      for (int half = 0; half < 2; ++half) own_terms_[half] = terms_(head_, loop_.row(half));
      __syncwarp();
    }
  }

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (int of_values = 0; of_values <= int{kOfKeys}; ++of_values) {
      const View<4>& view = !kOfKeys ? p_.grad_q : of_values != 0 ? p_.grad_v : p_.grad_k;
      const HeadView<T> results(view, loop_.work().batch, head_,
                                of_values != 0 ? p_.value_size : p_.head_size);
#pragma unroll 1
      for (int column = 0; column < results.columns; column += kAccColumns) {
        RepairAcc acc{};
        accumulate(acc, of_values != 0, column);
        if (of_values == 0) scale_scores(acc, p_.scoring.scale);
        if (adds_) add_stored(acc, results.from_column(column));
        loop_.store(acc, results.from_column(column));
      }
    }
  }

 private:
  static constexpr bool kOfKeys = kRows == Rows::keys;

  __device__ __forceinline__ void accumulate(RepairAcc& acc, bool of_values,
                                             int first_column) const {
    const auto wanted = [&](const Step& step) {
      return !adds_ || terms_.is_near_large(step.head, step.first);
    };
    loop_.for_each_step(wanted, [&](const Step& step, RepairScores& logits) {
      RepairScores grads[1]{};
      if (!of_values) loop_.add_grad_p(grads);
      OperandFragment<T> seen[kRepairN / kFragmentSize];
      mark_seen(seen, logits);
#pragma unroll
      for (int i = 0; i < kRepairN / 4; ++i) {
        QueryTerms of_column;
        bool left_out = false;
        if constexpr (kOfKeys) {
          const int query = step.first + i / 4 * kFragmentSize + device::fragment_column(i % 4);
          of_column = terms_(step.head, query);
          left_out = adds_ && !terms_.is_large(step.head, query);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& element = logits[i / 4](half, i % 4);
          float grad = grads[0][i / 4](half, i % 4);
          (kOfKeys ? of_column : own_terms_[half]).differentiate(element, grad, p_);
          element = left_out ? 0 : of_values ? element : grad;
        }
      }
      loop_.accumulate(acc, logits, seen, of_values, first_column);
    });
  }

  __device__ __forceinline__ void add_stored(RepairAcc& acc, const HeadView<T>& from) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!loop_.work().row_block.own.contains(loop_.row(half))) continue;
      const T* row = from.data + loop_.row(half) * from.stride;
#pragma unroll
      for (int i = 0; i < kAccColumns / 4; ++i) {
        const int column = i / 4 * kFragmentSize + device::fragment_column(i % 4);
        if (column < from.columns) acc[i / 4](half, i % 4) += static_cast<float>(row[column]);
      }
    }
    __syncwarp();
  }

  const BackwardProblem& p_;
  RepairLoop<T, kRows> loop_;
  SequenceTerms terms_;
  int head_;
  bool adds_;  // only the large rows' part, to what is stored
  QueryTerms own_terms_[2];
};

// By the whole block.
__device__ bool has_any_large_row(const BackwardProblem& p, const RowTerms& terms) {
  bool found = false;
#pragma unroll 16
  for (int i = static_cast<int>(threadIdx.x); i < p.heads * terms.row_blocks; i += kThreads)
    found |= terms.summaries[i].has_large_rows();
  return __syncthreads_or(found) != 0;
}

template <typename T, Rows kRows>
__device__ bool has_non_finite_gradient(const BackwardProblem& p, const TileCoord& tile) {
  const auto& [head, row_block] = tile;
  const int batch = p.masks.batch_of(row_block);
  const HeadView<T> grad_qk(kRows == Rows::keys ? p.grad_k : p.grad_q, batch, head, p.head_size);
  if (has_non_finite_column(grad_qk, row_block.own) || has_non_finite_row(grad_qk, row_block.own))
    return true;
  return kRows == Rows::keys &&
         has_non_finite_column(HeadView<T>(p.grad_v, batch, head, p.value_size), row_block.own);
}

template <typename T, Rows kRows>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_gradients_kernel(const __grid_constant__ BackwardProblem p,
                                      const __grid_constant__ RowTerms terms, int heads,
                                      unsigned items) {
  const bool has_large_rows = has_any_large_row(p, terms);
  if (!has_large_rows && !p.hides_non_finite()) return;
  const auto at = [&](unsigned item) { return tile_of(p.masks, kRows, kRepairM, heads, item); };
  const auto need_of = [&](unsigned item) {
    const TileCoord tile = at(item);
    if (tile.row_block.own.empty()) return Need::nothing;
    if (p.hides_non_finite() && has_non_finite_gradient<T, kRows>(p, tile)) return Need::everything;
    if (!has_large_rows) return Need::nothing;
    if constexpr (kRows == Rows::queries) {
      const WorkTile work = WorkTile::of<kRows>(p, tile, kRepairM, kRepairN);
      if (!SequenceTerms(p, terms, work).is_near_large(tile.head, tile.row_block.own.begin))
        return Need::nothing;
    }
    return Need::large_rows;
  };
  for_each_repair(items, need_of, [&](unsigned item, Need need) {
    Repairer<T, kRows>(p, terms, at(item), need).run();
  });
}

template <Rows kRows>
void launch(const BackwardProblem& problem, const RowTerms& terms, const Context& context) {
  const int heads = kRows == Rows::keys ? problem.kv_heads : problem.heads;
  const unsigned items = 1U * heads * problem.masks.row_blocks(kRows, kRepairM);
  if (items == 0) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_gradients_kernel<T, kRows>,
                   {blocks_for(items, context), kThreads, sizeof(RepairStorage<T>)}, context,
                   problem, terms, heads, items);
  });
}

}  // namespace

void finish_gradients(const BackwardProblem& problem, const RowTerms& terms,
                      const Context& context) {
  renormalise_large_rows(problem, terms, context);
  sum_sink_gradient(problem, terms, context);
  sum_bias_gradient(problem, terms, context);
  launch<Rows::keys>(problem, terms, context);
  launch<Rows::queries>(problem, terms, context);  // last: grad_q holds QueryTerms
  mark_bad_boundaries(problem, context);
}

}  // namespace merganser::attention::dense_backward::sm80
