#pragma once

#include "attention/common/logits.cuh"
#include "attention/dense_backward/sm90/config.cuh"

// The arithmetic between the MMAs, on a warp's 16 owned rows:
//
//   p = exp(logit - lse)        grad_scores = factor (grad_p - delta)
//
// The factor is p, but for the slope of the Score and for a query's sole key.
namespace merganser::attention::dense_backward::sm90 {

template <typename C>
class SoftmaxBackward {
 public:
  using T = C::T;
  using Scores = AccFragment[C::kFragments];
  using Operands = device::OperandFragment<T>[C::kFragments];
  using StepInfo = C::StepInfo;

  // `row` counts from the work tile's first.
  __device__ SoftmaxBackward(const Parameters& parameters, const WorkTile& work, int row)
      : p_(parameters), work_(work), row_(row) {
    if constexpr (C::kSide == Rows::queries) {
      const std::int64_t start = p_.terms.offset(work.query_heads.begin, work.first_terms) -
                                 p_.masks.origin(work.band.queries, p_.terms.height);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = work.first + row + device::fragment_row(half);
        lse_.x[half] = work.own.contains(query) ? p_.terms.lse[start + query] : INFINITY;
        delta_.x[half] = work.own.contains(query) ? p_.terms.delta[start + query] : 0;
      }
    }
  }

  // Where registers hold the scores and grad_p together.
  __device__ __forceinline__ void probs_and_grad_scores(int kind, const StepInfo& info,
                                                        Scores& scores, const Scores& grad_p,
                                                        Operands& p, Operands& grad_scores) const {
    for_each_fragment(kind, info, scores,
                      [&](int t, const AccFragment& probability, const AccFragment& factor) {
                        p[t] = device::pack<T>(probability);
                        grad_scores[t] = times_gradient(factor, grad_p[t], info, t);
                      });
  }

  // The same in two halves, between which the factors are rounded.
  __device__ __forceinline__ void probs_and_factors(int kind, const StepInfo& info, Scores& scores,
                                                    Operands& p, Operands& factors) const {
    for_each_fragment(kind, info, scores,
                      [&](int t, const AccFragment& probability, const AccFragment& factor) {
                        p[t] = device::pack<T>(probability);
                        factors[t] = device::pack<T>(factor);
                      });
  }

  __device__ __forceinline__ void to_grad_scores(const StepInfo& info, const Scores& grad_p,
                                                 Operands& factors) const {
#pragma unroll
    for (int t = 0; t < C::kFragments; ++t)
      factors[t] = times_gradient(device::unpack(factors[t]), grad_p[t], info, t);
  }

 private:
  // Calls visit(t, p, factor).
  template <typename Visit>
  __device__ __forceinline__ void for_each_fragment(int kind, const StepInfo& info, Scores& scores,
                                                    Visit&& visit) const {
    if (kind == Step::general) [[unlikely]] {
      to_logits<C::kSide>(scores, p_.scoring, p_.masks, work_.band, coord(info.step));
      const Score score = p_.scoring.score;
#pragma unroll
      for (int t = 0; t < C::kFragments; ++t) {
        const AccFragment lse = terms(t, info.lse, lse_);
        const AccFragment p = AccFragment::from([&](int half, int state) {
          return probability_of_logit(scores[t](half, state), p_.unit, lse(half, state));
        });
        visit(t, p, AccFragment::from([&](int half, int state) {
                const float slope = score.slope<true>(scores[t](half, state));
                return logit_gradient(p(half, state), slope, 0, p_.has_grad_lse);
              }));
      }
      return;
    }
    if (kind == Step::banded) [[unlikely]]
      apply_band<C::kSide>(scores, work_.band, coord(info.step));
    const float scale = p_.scoring.scale * device::kLog2E;
#pragma unroll
    for (int t = 0; t < C::kFragments; ++t) {
      const AccFragment lse = terms(t, info.lse, lse_);
      const AccFragment p = AccFragment::from([&](int half, int state) {
        return probability_of_score(scores[t](half, state), scale, lse(half, state));
      });
      visit(t, p, p);
    }
  }

  __device__ __forceinline__ device::OperandFragment<T> times_gradient(const AccFragment& factor,
                                                                       const AccFragment& grad_p,
                                                                       const StepInfo& info,
                                                                       int t) const {
    return device::pack<T>(factor * (grad_p - terms(t, info.delta, delta_)));
  }

  [[nodiscard]] __device__ ScoreCoord coord(const Step& step) const {
    return {work_.batch, step.head, work_.first + row_, step.first, step.bitmap};
  }

  // For each element of fragment t, the term of its query.
  __device__ __forceinline__ static AccFragment terms(int t, const float* of_columns,
                                                      RowValues of_rows) {
    if constexpr (C::kSide == Rows::queries) {
      return AccFragment::from([&](int half, int /*state*/) { return of_rows.x[half]; });
    } else {
      const auto* pairs = reinterpret_cast<const float2*>(of_columns + t * kFragmentSize +
                                                          device::fragment_column(0));
      const device::Columns columns{{pairs[0].x, pairs[0].y, pairs[4].x, pairs[4].y}};
      return AccFragment::from([&](int /*half*/, int state) { return columns.x[state]; });
    }
  }

  const Parameters& p_;
  const WorkTile& work_;
  int row_;
  RowValues lse_{}, delta_{};  // of the owned rows, where those are queries
};

}  // namespace merganser::attention::dense_backward::sm90
