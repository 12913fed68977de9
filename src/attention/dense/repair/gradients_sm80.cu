#include "attention/dense/repair/sweep.cuh"
#include "attention/dense/repair/terms.cuh"

// Computes again the strips of one side's gradients that a hidden NaN may have spoilt, and adds
// what the main kernels left out for the queries with a large lse.
namespace merganser::attention::dense {
namespace repair {
namespace {

template <typename T, Rows kRows>
class Repairer {
 public:
  __device__ Repairer(const BackwardProblem& p, const RowTerms& terms, const Assignment& assignment,
                      Need need)
      : p_(p),
        sweep_(p, p.grad_out, assignment),
        terms_(p, terms, sweep_.work()),
        head_(assignment.head),
        adds_(kOfKeys && need == Need::large_rows) {
    if constexpr (!kOfKeys) {
      // Now, for the first sweep writes over them.
#pragma unroll
      for (int half = 0; half < 2; ++half) own_terms_[half] = terms_(head_, sweep_.row(half));
      __syncwarp();
    }
  }

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (int of_values = 0; of_values <= int{kOfKeys}; ++of_values) {
      const View<4>& view = !kOfKeys ? p_.grad_q : of_values != 0 ? p_.grad_v : p_.grad_k;
      const Head<T> results(view, sweep_.work().batch, head_,
                            of_values != 0 ? p_.value_size : p_.head_size);
#pragma unroll 1
      for (int column = 0; column < results.columns; column += kSummed) {
        Sums sums{};
        sum(sums, of_values != 0, column);
        if (of_values == 0) scale_scores(sums, p_.scoring.scale);
        if (adds_) add_stored(sums, results.from_column(column));
        sweep_.store(sums, results.from_column(column));
      }
    }
  }

 private:
  static constexpr bool kOfKeys = kRows == Rows::keys;

  __device__ __forceinline__ void sum(Sums& sums, bool of_values, int first_column) const {
    const auto wanted = [&](const Step& step) {
      return !adds_ || terms_.is_near_large(step.head, step.first);
    };
    sweep_.for_each_step(wanted, [&](const Step& step, Scores& logits) {
      Scores grads[1]{};
      if (!of_values) sweep_.add_grad_p(grads);
      PackedTile<T> seen[kWidth / kTile];
      mark_seen(seen, logits);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        QueryTerms of_column;
        bool left_out = false;
        if constexpr (kOfKeys) {
          const int query = step.first + i / 4 * kTile + device::tile_column(i % 4);
          of_column = terms_(step.head, query);
          left_out = adds_ && !terms_.is_large(step.head, query);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& weight = logits[i / 4](half, i % 4);
          float grad = grads[0][i / 4](half, i % 4);
          (kOfKeys ? of_column : own_terms_[half]).differentiate(weight, grad, p_);
          weight = left_out ? 0 : of_values ? weight : grad;
        }
      }
      sweep_.add_product(sums, logits, seen, of_values, first_column);
    });
  }

  __device__ __forceinline__ void add_stored(Sums& sums, const Head<T>& from) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!sweep_.work().strip.own.contains(sweep_.row(half))) continue;
      const T* row = from.data + sweep_.row(half) * from.stride;
#pragma unroll
      for (int i = 0; i < kSummed / 4; ++i) {
        const int column = i / 4 * kTile + device::tile_column(i % 4);
        if (column < from.columns) sums[i / 4](half, i % 4) += static_cast<float>(row[column]);
      }
    }
    __syncwarp();
  }

  const BackwardProblem& p_;
  Sweep<T, kRows> sweep_;
  SequenceTerms terms_;
  int head_;
  bool adds_;  // only the large rows' part, to what is stored
  QueryTerms own_terms_[2];
};

// By the whole block.
__device__ bool has_any_large_row(const BackwardProblem& p, const RowTerms& terms) {
  bool found = false;
#pragma unroll 16
  for (int i = static_cast<int>(threadIdx.x); i < p.heads * terms.strips; i += kThreads)
    found |= terms.summaries[i].has_large_rows();
  return __syncthreads_or(found) != 0;
}

template <typename T, Rows kRows>
__device__ bool is_spoilt(const BackwardProblem& p, const Assignment& assignment) {
  const auto& [head, strip] = assignment;
  const int batch = p.masks.batch_of(strip);
  const Head<T> factors(kRows == Rows::keys ? p.grad_k : p.grad_q, batch, head, p.head_size);
  if (has_spoilt_column(factors, strip.own) || has_spoilt_row(factors, strip.own)) return true;
  return kRows == Rows::keys &&
         has_spoilt_column(Head<T>(p.grad_v, batch, head, p.value_size), strip.own);
}

template <typename T, Rows kRows>
__global__ void __launch_bounds__(kThreads, 2)
    attention_repair_gradients_kernel(const __grid_constant__ BackwardProblem p,
                                      const __grid_constant__ RowTerms terms, int heads,
                                      unsigned items) {
  const bool has_large_rows = has_any_large_row(p, terms);
  if (!has_large_rows && !p.hides_non_finite()) return;
  const auto at = [&](unsigned item) {
    return assignment_of(p.masks, kRows, kHeight, heads, item);
  };
  const auto need_of = [&](unsigned item) {
    const Assignment assignment = at(item);
    if (assignment.strip.own.empty()) return Need::nothing;
    if (p.hides_non_finite() && is_spoilt<T, kRows>(p, assignment)) return Need::everything;
    if (!has_large_rows) return Need::nothing;
    if constexpr (kRows == Rows::queries) {
      const Work work = Work::of<kRows>(p, assignment, kHeight, kWidth);
      if (!SequenceTerms(p, terms, work).is_near_large(assignment.head, assignment.strip.own.begin))
        return Need::nothing;
    }
    return Need::large_rows;
  };
  for_each_suspect(items, need_of, [&](unsigned item, Need need) {
    Repairer<T, kRows>(p, terms, at(item), need).run();
  });
}

template <Rows kRows>
void launch(const BackwardProblem& problem, const RowTerms& terms, const Context& context) {
  const int heads = kRows == Rows::keys ? problem.kv_heads : problem.heads;
  const unsigned items = 1U * heads * problem.masks.strips(kRows, kHeight);
  if (items == 0) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_repair_gradients_kernel<T, kRows>,
                   {blocks_for(items, context), kThreads, sizeof(Storage<T>)}, context, problem,
                   terms, heads, items);
  });
}

}  // namespace
}  // namespace repair

void finish_gradients(const BackwardProblem& problem, const RowTerms& terms,
                      const Context& context) {
  renormalise_large_rows(problem, terms, context);
  sum_sink_gradient(problem, terms, context);
  sum_bias_gradient(problem, terms, context);
  repair::launch<Rows::keys>(problem, terms, context);
  repair::launch<Rows::queries>(problem, terms, context);  // last: grad_q holds QueryTerms
  mark_bad_boundaries(problem, context);
}

}  // namespace merganser::attention::dense
