#pragma once

#include "attention/dense/sm80/scheduler.cuh"
#include "attention/dense_backward/problem.h"
#include "device/sm80/cp_async.cuh"

// From a row of scores and of their probabilities' gradients to probabilities and the gradients of
// the logits, both in place.
namespace merganser::attention::dense_backward::sm80 {

using namespace dense::sm80;  // the forward pass's scheduler, operands and repair loop

// One query's RowTerms.
struct Terms {
  float lse = INFINITY;
  float delta = 0;
};

// Where a sequence's query 0 would lie among the RowTerms of head 0.
__device__ inline std::int64_t terms_origin(const RowTerms& terms, const Masks& masks,
                                            const WorkTile& work) {
  return terms.offset(0,
                      masks.first_row_block(Rows::queries, terms.height, work.row_block.sequence)) -
         masks.origin(work.band.queries, terms.height);
}

// Those of a lane's two rows, where the rows are queries.
struct LaneTerms {
  Terms halves[2];

  __device__ static LaneTerms load(const RowTerms& terms, const Masks& masks, const WorkTile& work,
                                   int top) {
    const std::int64_t origin =
        terms_origin(terms, masks, work) + terms.offset(work.heads.begin, 0);
    LaneTerms result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = work.row_block.first + top + device::fragment_row(half);
      if (work.row_block.own.contains(query))
        result.halves[half] = {terms.lse[origin + query], terms.delta[origin + query]};
    }
    return result;
  }

  __device__ Terms operator()(int /*fragment*/, int half, int /*slot*/) const {
    return halves[half];
  }
};

// Those of a tile's columns, in shared memory.
template <int kBlockN>
struct alignas(16) ColumnTerms {
  float lse[kBlockN];
  float delta[kBlockN];

  // By the whole block: starts to copy them.
  __device__ void load(const RowTerms& terms, std::int64_t first) {
    const unsigned column = 4 * threadIdx.x;
    if (column >= kBlockN) return;
    device::cp_async::copy<16>(device::shared_address(lse + column), terms.lse + first + column);
    device::cp_async::copy<16>(device::shared_address(delta + column),
                               terms.delta + first + column);
  }

  __device__ Terms operator()(int fragment, int /*half*/, int slot) const {
    const auto entry = [&](const float* values) {
      const auto pair = *reinterpret_cast<const float2*>(values + fragment * device::kFragmentSize +
                                                         device::fragment_column(slot / 2 * 2));
      return slot % 2 == 0 ? pair.x : pair.y;
    };
    return {entry(lse), entry(delta)};
  }
};

template <int kFragments, typename TermsOf, typename Change>
__device__ __forceinline__ void transform_both(device::AccFragment (&scores)[kFragments],
                                               device::AccFragment (&grads)[kFragments],
                                               const TermsOf& terms_of, Change&& change) {
#pragma unroll
  for (int i = 0; i < 8 * kFragments; ++i) {
    const int fragment = i / 8;
    const int half = i % 2;
    const int slot = i / 2 % 4;
    change(scores[fragment](half, slot), grads[fragment](half, slot),
           terms_of(fragment, half, slot));
  }
}

// For tiles that need no to_logits.
template <int kFragments, typename TermsOf>
__device__ __forceinline__ void differentiate_plain(device::AccFragment (&scores)[kFragments],
                                                    device::AccFragment (&grads)[kFragments],
                                                    const TermsOf& terms_of, float scale) {
  transform_both(scores, grads, terms_of, [&](float& score, float& grad, Terms terms) {
    score = probability_of_score(score, scale * device::kLog2E, terms.lse);
    grad = score * (grad - terms.delta);
  });
}

// For any tiles. The gradients are those of the logits before the Score.
template <Rows kRows, int kFragments, typename TermsOf>
__device__ __forceinline__ void differentiate(device::AccFragment (&scores)[kFragments],
                                              device::AccFragment (&grads)[kFragments],
                                              const TermsOf& terms_of, const BackwardProblem& p,
                                              const Band& band, const ScoreCoord& coord) {
  to_logits<kRows>(scores, p.scoring, p.masks, band, coord);
  const Score score = p.scoring.score;
  const LogitUnit unit = p.scoring.unit();
  transform_both(scores, grads, terms_of, [&](float& logit, float& grad, Terms terms) {
    const float slope = score.slope(logit);
    logit = probability_of_logit(logit, unit, terms.lse);
    grad = logit_gradient(logit, grad, terms.delta, bool{p.grad_lse}) * slope;
  });
}

}  // namespace merganser::attention::dense_backward::sm80
