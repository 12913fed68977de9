#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "moe/top_k/key.h"
#include "moe/top_k/problem.h"
#include "rowwise/common/cpu_rows.h"

namespace merganser::topk {
namespace {

using rowwise::Row;

template <typename Body>
void for_each_row(const Matrix& matrix, Body body) {
  rowwise::for_each_batch(matrix.shape, [&](std::int64_t /*batch*/, int first, int end) {
    for (int row = first; row < end; ++row) body(row);
  });
}

Row load(const Matrix& matrix, int row) {
  Row elements(matrix.shape.columns);
  rowwise::load_row(elements, matrix.view, matrix.shape.index(row));
  return elements;
}

// The indices of the k largest once they are rounded to float32, largest first.
std::vector<int> best(std::span<const double> elements, int k) {
  std::vector<Key> keys(elements.size());
  for (std::size_t i = 0; i < keys.size(); ++i)
    keys[i] = key_of(static_cast<float>(elements[i]), static_cast<int>(i));
  std::ranges::nth_element(keys, keys.begin() + k, std::greater());
  keys.resize(k);
  std::ranges::sort(keys, std::greater());
  std::vector<int> indices(k);
  std::ranges::transform(keys, indices.begin(), column_of);
  return indices;
}

Row pick(std::span<const double> elements, const std::vector<int>& indices) {
  Row picked(indices.size());
  std::ranges::transform(indices, picked.begin(), [&](int index) { return elements[index]; });
  return picked;
}

double sum_of(const Row& row) { return std::accumulate(row.begin(), row.end(), 0.0); }

Row softmax_of(Row row) {
  const double largest = std::ranges::max(row);
  for (double& element : row) element = std::exp(element - largest);
  const double sum = sum_of(row);
  for (double& element : row) element /= sum;
  return row;
}

double sqrt_softplus(double x) {
  return std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
}

// Of a score by its own logit. A softmax has a term for the others too.
double slope_of(double logit, double score, Scoring scoring) {
  if (scoring == Scoring::sqrt_softplus) return score == 0 ? 0 : cpu::sigmoid(logit) / (2 * score);
  return score * (scoring == Scoring::softmax ? 1 : cpu::sigmoid(-logit));
}

Row scores_of(Row logits, Scoring scoring) {
  if (scoring == Scoring::softmax) return softmax_of(std::move(logits));
  std::ranges::transform(logits, logits.begin(),
                         scoring == Scoring::sigmoid ? cpu::sigmoid<double> : sqrt_softplus);
  return logits;
}

// What experts are chosen by: score + bias in the best groups, and -inf in the others.
Row merits_of(const Row& scores, const RouteProblem& p) {
  Row merits = p.bias.view ? load(p.bias, 0) : Row(scores.size());
  std::ranges::transform(merits, scores, merits.begin(), std::plus());
  const auto members = [&](Row& row, std::size_t group) {
    return std::span(row).subspan(group * p.group_size, p.group_size);
  };
  Row of_groups(p.groups);
  for (int group = 0; group < p.groups; ++group) {
    const auto own = members(merits, group);
    of_groups[group] = sum_of(pick(own, best(own, std::min(2, p.group_size))));
  }
  Row kept(merits.size(), -INFINITY);
  for (const int group : best(of_groups, p.top_groups))
    std::ranges::copy(members(merits, group), members(kept, group).begin());
  return kept;
}

// An id may be one past the experts.
std::vector<int> experts_of(int row, const Row& logits, const Row& scores, const RouteProblem& p) {
  if (!p.table.token_ids) return best(p.chooses_by_logits() ? logits : merits_of(scores, p), p.k);
  std::vector<int> ids(p.k);
  for (int slot = 0; slot < p.k; ++slot)
    ids[slot] = p.table.expert(p.logits.shape.index(row), slot, p.logits.shape.columns);
  return ids;
}

// Calls visit(slot, column) for each index of a row that is in range.
template <typename Visit>
void for_each_chosen(const SlotMatrix& indices, int row, int k, int columns, Visit visit) {
  for (int slot = 0; slot < k; ++slot) {
    const int column = *indices.at<int>(row, slot);
    if (column >= 0 && column < columns) visit(slot, column);
  }
}

}  // namespace

void run_on_cpu(const TopKProblem& p, const Context& /*context*/) {
  if (p.k == 0) return;
  for_each_row(p.x, [&](int row) {
    const Row x = load(p.x, row);
    const std::vector<int> indices = best(x, p.k);
    const Row values = p.softmax ? softmax_of(pick(x, indices)) : pick(x, indices);
    for (int slot = 0; slot < p.k; ++slot) {
      cpu::store(static_cast<float>(values[slot]), p.values.row(row), slot);
      *p.indices.at<int>(row, slot) = indices[slot];
    }
  });
}

void run_on_cpu(const TopKBackwardProblem& p, const Context& /*context*/) {
  const rowwise::RowShape shape = p.grad_x.shape;
  for_each_row(p.grad_x, [&](int row) {
    const auto upstream = [&](int slot) -> double {
      return cpu::load(p.grad_values.row(row), slot);
    };
    double dot = 0;
    for (int slot = 0; p.values && slot < p.k; ++slot)
      dot += upstream(slot) * cpu::load(p.values.row(row), slot);
    Row grad(shape.columns);
    for_each_chosen(p.indices, row, p.k, shape.columns, [&](int slot, int column) {
      grad[column] = (upstream(slot) - dot) * (p.values ? cpu::load(p.values.row(row), slot) : 1);
    });
    rowwise::store_row(grad, p.grad_x.view, shape.index(row));
  });
}

void run_on_cpu(const RouteProblem& p, const Context& /*context*/) {
  for_each_row(p.logits, [&](int row) {
    const Row logits = load(p.logits, row);
    Row scores = scores_of(logits, p.weighting.scoring);
    const std::vector<int> ids = experts_of(row, logits, scores, p);
    const bool lost = std::ranges::count(ids, p.logits.shape.columns) > 0;
    scores.push_back(NAN);
    const double factor = lost ? NAN : p.weighting.factor(sum_of(pick(scores, ids)));
    for (int slot = 0; slot < p.k; ++slot) {
      *p.weights.at<float>(row, slot) = static_cast<float>(factor * scores[ids[slot]]);
      *p.expert_ids.at<int>(row, slot) = ids[slot];
    }
  });
}

void run_on_cpu(const RouteBackwardProblem& p, const Context& /*context*/) {
  const rowwise::RowShape shape = p.logits.shape;
  const bool softmax = p.weighting.scoring == Scoring::softmax;
  for_each_row(p.logits, [&](int row) {
    const Row logits = load(p.logits, row);
    const Row scores = scores_of(logits, p.weighting.scoring);
    double sum = 0;
    double dot = 0;
    for_each_chosen(p.expert_ids, row, p.k, shape.columns, [&](int slot, int id) {
      sum += scores[id];
      dot += scores[id] * *p.grad_weights.at<float>(row, slot);
    });
    const auto back = p.weighting.pullback(sum, dot);
    Row grad(shape.columns);
    for (int id = 0; softmax && id < shape.columns; ++id)
      grad[id] = -scores[id] * back.through_softmax;
    for_each_chosen(p.expert_ids, row, p.k, shape.columns, [&](int slot, int id) {
      const double slope = slope_of(logits[id], scores[id], p.weighting.scoring);
      grad[id] += slope * back.factor * (*p.grad_weights.at<float>(row, slot) - back.mean);
    });
    rowwise::store_row(grad, p.grad_logits.view, shape.index(row));
  });
}

}  // namespace merganser::topk
