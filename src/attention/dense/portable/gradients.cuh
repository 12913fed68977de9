#pragma once

#include "attention/dense/portable/walk.cuh"
#include "device/async_copy.cuh"

// From a row of scores and of their probabilities' gradients to probabilities and the gradients of
// the logits, both in place.
namespace merganser::attention::dense::portable {

// One query's RowTerms.
struct Terms {
  float lse = INFINITY;
  float row_sum = 0;
};

// Where a sequence's query 0 would lie among the RowTerms of head 0.
__device__ inline std::int64_t terms_origin(const RowTerms& terms, const Masks& masks,
                                            const Work& work) {
  return terms.offset(0, masks.first_strip(Rows::queries, terms.height, work.strip.sequence)) -
         masks.origin(work.band.queries, terms.height);
}

// Those of a lane's two rows in a tile of a strip of queries.
struct LaneTerms {
  Terms halves[2];

  __device__ static LaneTerms load(const RowTerms& terms, const Masks& masks, const Work& work,
                                   int top) {
    const std::int64_t origin =
        terms_origin(terms, masks, work) + terms.offset(work.heads.begin, 0);
    LaneTerms result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = work.strip.first + top + device::tile_row(half);
      if (work.strip.own.contains(query))
        result.halves[half] = {terms.lse[origin + query], terms.row_sum[origin + query]};
    }
    return result;
  }

  __device__ Terms operator()(int /*tile*/, int half, int /*slot*/) const { return halves[half]; }
};

// Those of a tile's columns, in shared memory.
template <int kWidth>
struct alignas(16) ColumnTerms {
  float lse[kWidth];
  float row_sum[kWidth];

  // By the whole block: starts to copy them.
  __device__ void load(const RowTerms& terms, std::int64_t first) {
    const unsigned column = 4 * threadIdx.x;
    if (column >= kWidth) return;
    device::async_copy::start<16>(device::shared_address(lse + column), terms.lse + first + column);
    device::async_copy::start<16>(device::shared_address(row_sum + column),
                                  terms.row_sum + first + column);
  }

  __device__ Terms operator()(int tile, int /*half*/, int slot) const {
    const auto entry = [&](const float* values) {
      const auto pair = *reinterpret_cast<const float2*>(values + tile * device::kTile +
                                                         device::tile_column(slot / 2 * 2));
      return slot % 2 == 0 ? pair.x : pair.y;
    };
    return {entry(lse), entry(row_sum)};
  }
};

template <int kTiles, typename TermsOf, typename Change>
__device__ __forceinline__ void change_both(device::Tile (&scores)[kTiles],
                                            device::Tile (&grads)[kTiles], const TermsOf& terms_of,
                                            Change&& change) {
#pragma unroll
  for (int i = 0; i < 8 * kTiles; ++i) {
    const int tile = i / 8;
    const int half = i % 2;
    const int slot = i / 2 % 4;
    change(scores[tile](half, slot), grads[tile](half, slot), terms_of(tile, half, slot));
  }
}

// For tiles that need no to_logits.
template <int kTiles, typename TermsOf>
__device__ __forceinline__ void differentiate_plain(device::Tile (&scores)[kTiles],
                                                    device::Tile (&grads)[kTiles],
                                                    const TermsOf& terms_of, float scale) {
  change_both(scores, grads, terms_of, [&](float& score, float& grad, Terms terms) {
    score = probability_of_score(score, scale * device::kLog2E, terms.lse);
    grad = score * (grad - terms.row_sum);
  });
}

// For any tiles. The gradients are those of the logits before the softcap.
template <Rows kRows, int kTiles, typename TermsOf>
__device__ __forceinline__ void differentiate(device::Tile (&scores)[kTiles],
                                              device::Tile (&grads)[kTiles],
                                              const TermsOf& terms_of, const BackwardProblem& p,
                                              const Band& band, const Patch& patch) {
  to_logits<kRows>(scores, p.scoring, p.masks, band, patch);
  const float softcap = p.scoring.softcap;
  const Unit unit = p.scoring.unit();
  change_both(scores, grads, terms_of, [&](float& logit, float& grad, Terms terms) {
    const float slope = softcap > 0 ? softcap_slope(logit, softcap) : 1;
    logit = probability_of_logit(logit, unit, terms.lse);
    grad = logit_gradient(logit, grad, terms.row_sum, bool{p.grad_lse}) * slope;
  });
}

}  // namespace merganser::attention::dense::portable
