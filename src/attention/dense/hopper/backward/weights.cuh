#pragma once

#include "attention/dense/hopper/backward/block.cuh"
#include "attention/logits.cuh"

// The arithmetic between the products, on a warp's 16 owned rows:
//
//   p = exp(logit - lse)        grad_scores = factor (grad_p - row_sum)
//
// The factor is p, but for the slope of a softcap and for a query's sole key.
namespace merganser::attention::dense::hopper::backward {

template <typename B>
class Weigher {
 public:
  using T = B::T;
  using Tile = device::Tile;
  using Tiles = Tile[B::kTiles];
  using Weights = device::PackedTile<T>[B::kTiles];
  using Notes = B::Notes;

  // `row` counts from the job's first.
  __device__ Weigher(const Parameters& parameters, const Job& job, int row)
      : p_(parameters), job_(job), row_(row) {
    if constexpr (B::kSide == Rows::queries) {
      const std::int64_t start = p_.terms.offset(job.query_heads.begin, job.first_terms) -
                                 p_.masks.origin(job.band.queries, p_.terms.height);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = job.first + row + device::tile_row(half);
        lse_.x[half] = job.own.contains(query) ? p_.terms.lse[start + query] : INFINITY;
        row_sum_.x[half] = job.own.contains(query) ? p_.terms.row_sum[start + query] : 0;
      }
    }
  }

  // Where registers hold the scores and grad_p together.
  __device__ __forceinline__ void weigh(int kind, const Notes& notes, Tiles& scores,
                                        const Tiles& grad_p, Weights& p,
                                        Weights& grad_scores) const {
    for_each_tile(kind, notes, scores, [&](int t, const Tile& probability, const Tile& factor) {
      p[t] = device::pack<T>(probability);
      grad_scores[t] = times_gradient(factor, grad_p[t], notes, t);
    });
  }

  // The same in two halves, between which the factors are rounded.
  __device__ __forceinline__ void weigh_scores(int kind, const Notes& notes, Tiles& scores,
                                               Weights& p, Weights& factors) const {
    for_each_tile(kind, notes, scores, [&](int t, const Tile& probability, const Tile& factor) {
      p[t] = device::pack<T>(probability);
      factors[t] = device::pack<T>(factor);
    });
  }

  __device__ __forceinline__ void to_grad_scores(const Notes& notes, const Tiles& grad_p,
                                                 Weights& factors) const {
#pragma unroll
    for (int t = 0; t < B::kTiles; ++t)
      factors[t] = times_gradient(device::unpack(factors[t]), grad_p[t], notes, t);
  }

 private:
  // Calls visit(t, p, factor).
  template <typename Visit>
  __device__ __forceinline__ void for_each_tile(int kind, const Notes& notes, Tiles& scores,
                                                Visit&& visit) const {
    if (kind == Step::general) [[unlikely]] {
      to_logits<B::kSide>(scores, p_.scoring, p_.masks, job_.band, patch(notes.step));
      const float softcap = p_.scoring.softcap > 0 ? p_.scoring.softcap : INFINITY;
#pragma unroll
      for (int t = 0; t < B::kTiles; ++t) {
        const Tile lse = terms(t, notes.lse, lse_);
        const Tile p = Tile::from([&](int half, int slot) {
          return probability_of_logit(scores[t](half, slot), p_.unit, lse(half, slot));
        });
        visit(t, p, Tile::from([&](int half, int slot) {
                const float slope = softcap_slope(scores[t](half, slot), softcap);
                return logit_gradient(p(half, slot), slope, 0, p_.has_grad_lse);
              }));
      }
      return;
    }
    if (kind == Step::banded) [[unlikely]]
      apply_band<B::kSide>(scores, job_.band, patch(notes.step));
    const float scale = p_.scoring.scale * device::kLog2E;
#pragma unroll
    for (int t = 0; t < B::kTiles; ++t) {
      const Tile lse = terms(t, notes.lse, lse_);
      const Tile p = Tile::from([&](int half, int slot) {
        return probability_of_score(scores[t](half, slot), scale, lse(half, slot));
      });
      visit(t, p, p);
    }
  }

  __device__ __forceinline__ device::PackedTile<T> times_gradient(const Tile& factor,
                                                                  const Tile& grad_p,
                                                                  const Notes& notes, int t) const {
    return device::pack<T>(factor * (grad_p - terms(t, notes.row_sum, row_sum_)));
  }

  [[nodiscard]] __device__ Patch patch(const Step& step) const {
    return {job_.batch, step.head, job_.first + row_, step.first, step.bitmap};
  }

  // For each element of tile t, the term of its query.
  __device__ __forceinline__ static Tile terms(int t, const float* of_columns, RowValues of_rows) {
    if constexpr (B::kSide == Rows::queries) {
      return Tile::from([&](int half, int /*slot*/) { return of_rows.x[half]; });
    } else {
      const auto* pairs =
          reinterpret_cast<const float2*>(of_columns + t * device::kTile + device::tile_column(0));
      const device::Columns columns{{pairs[0].x, pairs[0].y, pairs[4].x, pairs[4].y}};
      return Tile::from([&](int /*half*/, int slot) { return columns.x[slot]; });
    }
  }

  const Parameters& p_;
  const Job& job_;
  int row_;
  RowValues lse_{}, row_sum_{};  // of the owned rows, where those are queries
};

}  // namespace merganser::attention::dense::hopper::backward
