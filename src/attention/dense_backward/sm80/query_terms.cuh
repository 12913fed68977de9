#pragma once

#include "attention/dense_backward/sm80/softmax_backward.cuh"

// The terms of every query, those with a large lse included.
namespace merganser::attention::dense_backward::sm80 {

// p = exp2((logit - maximum) unit.base2 - lse). Only a large row has a maximum.
struct alignas(16) QueryTerms {
  float maximum = 0;
  float lse = INFINITY;
  float delta = 0;

  // A large row keeps them in its row of grad_q, which is written last. The workspace has no room,
  // and cannot grow: exported programs fix its size.
  __device__ static QueryTerms& of_large_row(const BackwardProblem& p, int batch, int query,
                                             int head) {
    return *reinterpret_cast<QueryTerms*>(p.grad_q.at<std::uint16_t>(batch, query, head));
  }

  // From a logit and its probability's gradient to the probability, and the gradient of the logit
  // before the Score. Both are 0 for a hidden key, whatever the others are.
  __device__ __forceinline__ void differentiate(float& logit, float& grad,
                                                const BackwardProblem& p) const {
    const float slope = p.scoring.score.slope(logit);
    const float probability = probability_of_logit(logit - maximum, p.scoring.unit(), lse);
    const float factor = logit_gradient(probability, slope, 0, bool{p.grad_lse});
    const bool hidden = logit == -INFINITY;
    grad = hidden ? 0 : factor * (grad - delta);
    logit = hidden ? 0 : probability;
  }
};
static_assert(sizeof(QueryTerms) == kVectorWidth * sizeof(std::uint16_t));

// Of the queries of one sequence.
class SequenceTerms {
 public:
  __device__ SequenceTerms(const BackwardProblem& p, const RowTerms& terms, const WorkTile& work)
      : p_(p), terms_(terms), work_(work), origin_(terms_origin(terms, p.masks, work)) {}

  [[nodiscard]] __device__ bool is_large(int head, int query) const {
    return is_inside(query) && is_large_lse(*p_.lse.at<float>(work_.batch, head, query));
  }

  // Whether the row block of RowTerms that holds this query has any large row.
  [[nodiscard]] __device__ bool is_near_large(int head, int query) const {
    return terms_.summaries[index(head, query) / terms_.height].has_large_rows();
  }

  [[nodiscard]] __device__ QueryTerms operator()(int head, int query) const {
    if (is_large(head, query)) return QueryTerms::of_large_row(p_, work_.batch, query, head);
    if (!is_inside(query)) return {};
    return {0, terms_.lse[index(head, query)], terms_.delta[index(head, query)]};
  }

 private:
  [[nodiscard]] __device__ bool is_inside(int query) const {
    return work_.band.queries.contains(query) && !work_.band.is_padding();
  }
  [[nodiscard]] __device__ std::int64_t index(int head, int query) const {
    return origin_ + terms_.offset(head, 0) + query;
  }

  const BackwardProblem& p_;
  const RowTerms& terms_;
  const WorkTile& work_;
  std::int64_t origin_;
};

}  // namespace merganser::attention::dense_backward::sm80
