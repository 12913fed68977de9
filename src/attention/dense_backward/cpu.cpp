#include "attention/dense/cpu.h"

#include <cmath>
#include <vector>

#include "attention/dense_backward/problem.h"

namespace merganser::attention::dense_backward::cpu_tier {

namespace {

using dense::cpu_tier::for_each_pair;
using dense::cpu_tier::for_each_row;
using dense::cpu_tier::Heads;
using dense::cpu_tier::Operands;
using dense::cpu_tier::Pair;
using dense::cpu_tier::RowAccumulator;
using dense::cpu_tier::RowSoftmax;

class Backward {
 public:
  explicit Backward(const BackwardProblem& p)
      : p_(p),
        operands_(p),
        grad_out_(p.grad_out, p.masks.batches, p.masks.queries, p.heads, p.value_size),
        rows_(static_cast<std::size_t>(p.masks.batches) * p.heads * p.masks.queries) {
    const Heads out(p.out, p.masks.batches, p.masks.queries, p.heads, p.value_size);
    // Results in float32 show the rounding of lse sooner.
    const float limit = p.q.dtype == DType::float32 ? kLargeLse / 16 : kLargeLse;
    for_each_row(p, Rows::queries, p.heads, [&](const Sequence& sequence, int head, int query) {
      const int batch = sequence.batch;
      const float lse = cpu::load(p.lse, batch, head, query);
      QueryTerms& row = rows_[row_index(batch, head, query)];
      row = is_large_lse(lse, limit)
                ? renormalised(sequence, head, query)
                : QueryTerms{lse, 0, dot(grad_out_(batch, query, head), out(batch, query, head))};
      if (p.grad_lse) row.delta -= cpu::load(p.grad_lse, batch, head, query);
    });
  }

  void sum_queries() const {
    for_each_row(p_, Rows::queries, p_.heads, [&](const Sequence& sequence, int head, int query) {
      RowAccumulator grad_q(p_.head_size);
      for_each_seen(Rows::queries, sequence, head, query,
                    [&](Pair at, Terms terms) { grad_q.add(terms.grad_logit, operands_.key(at)); });
      grad_q.store(p_.scoring.scale, p_.grad_q, sequence.batch, query, head);
    });
  }

  void sum_keys() const {
    for_each_row(p_, Rows::keys, p_.kv_heads, [&](const Sequence& sequence, int kv_head, int key) {
      RowAccumulator grad_k(p_.head_size);
      RowAccumulator grad_v(p_.value_size);
      for (int head = kv_head * p_.group(); head < (kv_head + 1) * p_.group(); ++head) {
        for_each_seen(Rows::keys, sequence, head, key, [&](Pair at, Terms terms) {
          grad_k.add(terms.grad_logit, operands_.query(at));
          grad_v.add(terms.probability, grad_out_(at.batch, at.query, at.head));
        });
      }
      grad_k.store(p_.scoring.scale, p_.grad_k, sequence.batch, key, kv_head);
      grad_v.store(1, p_.grad_v, sequence.batch, key, kv_head);
    });
  }

  // A thread takes one row of the gradient, and adds up all that is broadcast from it.
  void sum_bias() const {
    const Masks& masks = p_.masks;
    const auto size = [&](int axis, int all) { return p_.grad_bias.stride[axis] != 0 ? all : 1; };
    const auto sources = [&](int axis, int all, int index) {
      return p_.grad_bias.stride[axis] != 0 ? Range{index, index + 1} : Range{0, all};
    };
    const int heads = size(1, p_.heads);
    const int queries = size(2, masks.queries);
    const int keys = size(3, masks.keys);
    const std::int64_t rows = std::int64_t{size(0, masks.batches)} * heads * queries;
    const double cost = static_cast<double>(rows_.size()) * masks.keys * p_.head_size;
    parallel_for(rows, cost, [&](std::int64_t row) {
      const auto batch = static_cast<int>(row / queries / heads);
      const auto head = static_cast<int>(row / queries % heads);
      const auto query = static_cast<int>(row % queries);
      std::vector<double> acc(keys);
      const Range sequences =
          masks.is_packed() ? Range{0, masks.sequences()} : sources(0, masks.batches, batch);
      for_each_query(sequences, sources(1, p_.heads, head), sources(2, masks.queries, query),
                     [&](const Sequence& sequence, int from_head, int from_query) {
                       for_each_seen(
                           Rows::queries, sequence, from_head, from_query,
                           [&](Pair at, Terms terms) { acc[at.key % keys] += terms.grad_logit; });
                     });
      for (int key = 0; key < keys; ++key)
        cpu::store(static_cast<float>(acc[key]), p_.grad_bias, batch, head, query, key);
    });
  }

  void sum_sinks() const {
    for (int head = 0; head < p_.heads; ++head) {
      double sum = 0;
      for_each_query({0, p_.masks.sequences()}, {head, head + 1}, {0, p_.masks.queries},
                     [&](const Sequence& sequence, int /*head*/, int query) {
                       const float sink = operands_.sink(sequence.band, head);
                       if (sink == -INFINITY) return;
                       const QueryTerms& row = rows_[row_index(sequence.batch, head, query)];
                       sum -= std::exp(RowSoftmax::distance(sink, row.offset) - row.log_total) *
                              row.delta;
                     });
      cpu::store(static_cast<float>(sum), p_.grad_sinks, head);
    }
  }

 private:
  struct Terms {
    float probability = 0;
    float grad_logit = 0;  // before the Score
  };

  // A probability is exp((logit - offset) - log_total).
  struct QueryTerms {
    double offset = 0;
    float log_total = 0;
    float delta = 0;  // sum(grad_out * out) - grad_lse
  };

  // Without lse and the output, whose rounding large logits would magnify.
  [[nodiscard]] QueryTerms renormalised(const Sequence& sequence, int head, int query) const {
    const RowSoftmax softmax(operands_, sequence, head, query);
    double sum = 0;
    for (const auto& [prob, value] : softmax.seen())
      sum += prob * dot(grad_out_(sequence.batch, query, head), value);
    return {softmax.maximum(), static_cast<float>(std::log(softmax.total())),
            static_cast<float>(sum / softmax.total())};
  }

  // As for_each_pair, but without those that a bias hides. Calls visit(pair, terms).
  template <typename Visit>
  void for_each_seen(Rows side, const Sequence& sequence, int head, int row, Visit&& visit) const {
    for_each_pair(p_.masks, side, sequence, head, row, [&](Pair at) {
      const double logit = operands_.logit(sequence.band, at);
      if (logit == -INFINITY) return;
      const auto [offset, log_total, delta] = rows_[row_index(at.batch, at.head, at.query)];
      const float probability = std::exp(static_cast<float>(logit - offset) - log_total);
      const float grad_p = dot(grad_out_(at.batch, at.query, at.head), operands_.value(at));
      const float slope = p_.scoring.score.slope(static_cast<float>(logit));
      visit(at, Terms{probability, probability * (grad_p - delta) * slope});
    });
  }

  // On this thread, in a fixed order.
  template <typename Visit>
  void for_each_query(Range sequences, Range heads, Range queries, Visit&& visit) const {
    for (int index = sequences.begin; index < sequences.end; ++index) {
      const Sequence sequence = p_.masks.sequence(index);
      const Range rows = queries & sequence.band.queries;
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int query = rows.begin; query < rows.end; ++query) visit(sequence, head, query);
      }
    }
  }

  [[nodiscard]] std::size_t row_index(std::size_t batch, int head, int query) const {
    return (batch * p_.heads + head) * p_.masks.queries + query;
  }

  BackwardProblem p_;
  Operands operands_;
  Heads grad_out_;
  std::vector<QueryTerms> rows_;
};

}  // namespace

void run(const BackwardProblem& p, const Context& /*context*/) {
  if (p.masks.has_bad_boundary()) return p.spoil({});
  const Backward backward(p);
  backward.sum_queries();
  backward.sum_keys();
  if (p.grad_bias) backward.sum_bias();
  if (p.grad_sinks) backward.sum_sinks();
}

}  // namespace merganser::attention::dense_backward::cpu_tier
