#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "moe/routing/problem.h"

namespace merganser::routing {
namespace {

// Key i is named by slots[starts[i]] ... slots[starts[i + 1] - 1], which rise.
struct SortedSlots {
  std::vector<int> starts;
  std::vector<int> slots;

  SortedSlots(const View<1>& keys, int count, int limit) : starts(limit + 1) {
    for (int slot = 0; slot < count; ++slot) {
      if (const int key = index_below(limit, keys, slot); key >= 0) ++starts[key + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    slots.resize(starts.back());
    std::vector<int> next = starts;
    for (int slot = 0; slot < count; ++slot) {
      if (const int key = index_below(limit, keys, slot); key >= 0) slots[next[key]++] = slot;
    }
  }
};

class RowSum {
 public:
  explicit RowSum(int columns) : acc_(columns) {}

  void add(const View<2>& matrix, int row, const View<1>& weights, int slot) {
    const float weight = weights ? cpu::load(weights, slot) : 1;
    for (std::size_t i = 0; i < acc_.size(); ++i) acc_[i] += weight * cpu::load(matrix, row, i);
  }

  void make_nan() { std::ranges::fill(acc_, NAN); }

  void store(const View<2>& matrix, std::int64_t row) const {
    for (std::size_t i = 0; i < acc_.size(); ++i) cpu::store(acc_[i], matrix, row, i);
  }

 private:
  std::vector<float> acc_;
};

std::byte* element(const View<2>& matrix, std::int64_t row, int column) {
  return static_cast<std::byte*>(matrix.data) + matrix.offset(row, column) * size_of(matrix.dtype);
}

double cost_of(double rows, int columns) { return 4 * rows * columns; }

}  // namespace

void run_on_cpu(const ExpertSortProblem& p, const Context& /*context*/) {
  const int slots = p.tokens * p.k;
  const SortedSlots sorted(p.expert_ids, slots, p.experts);
  for (int expert = 0; expert < p.experts; ++expert)
    *p.group_sizes.at<int>(expert) = sorted.starts[expert + 1] - sorted.starts[expert];
  for (int i = 0; i < slots; ++i) {
    *p.token_of_row.at<int>(i) = -1;
    *p.row_of_slot.at<int>(i) = row_of_unsorted(named_row(p.experts, p.expert_ids, i));
  }
  for (int row = 0; row < sorted.starts.back(); ++row) {
    *p.token_of_row.at<int>(row) = sorted.slots[row] / p.k;
    *p.row_of_slot.at<int>(sorted.slots[row]) = row;
  }
}

void run_on_cpu(const GatherProblem& p, const Context& /*context*/) {
  const bool contiguous = p.x.stride[1] == 1 && p.out.stride[1] == 1;
  const int step = contiguous ? p.columns : 1;
  const std::size_t bytes = static_cast<std::size_t>(step) * size_of(p.x.dtype);
  parallel_for(p.slots, cost_of(p.slots, p.columns), [&](std::int64_t slot) {
    const int row = named_row(p.rows, p.indices, static_cast<int>(slot));
    for (int column = 0; column < p.columns; column += step) {
      if (row >= 0) {
        std::memcpy(element(p.out, slot, column), element(p.x, row, column), bytes);
      } else {
        std::memset(element(p.out, slot, column), row == kBadRow ? 0xff : 0, bytes);
      }
    }
  });
}

void run_on_cpu(const CombineProblem& p, const Context& /*context*/) {
  parallel_for(p.tokens, cost_of(p.tokens * p.k, p.columns), [&](std::int64_t token) {
    RowSum sum(p.columns);
    for (int slot = static_cast<int>(token) * p.k; slot < (token + 1) * p.k; ++slot) {
      const int row = named_row(p.rows, p.row_of_slot, slot);
      if (row >= 0) sum.add(p.y, row, p.weights, slot);
      if (row == kBadRow) sum.make_nan();
    }
    sum.store(p.out, token);
  });
}

void run_on_cpu(const ScatterProblem& p, const Context& /*context*/) {
  const SortedSlots sorted(p.row_of_slot, p.tokens * p.k, p.rows);
  parallel_for(p.rows, cost_of(p.tokens * p.k, p.columns), [&](std::int64_t row) {
    RowSum sum(p.columns);
    for (int i = sorted.starts[row]; i < sorted.starts[row + 1]; ++i)
      sum.add(p.x, sorted.slots[i] / p.k, p.weights, sorted.slots[i]);
    sum.store(p.out, row);
  });
}

void run_on_cpu(const CombineBackwardProblem& p, const Context& context) {
  const int slots = p.grad_weights ? p.tokens * p.k : 0;
  parallel_for(slots, cost_of(slots, p.columns), [&](std::int64_t slot) {
    const int row = named_row(p.rows, p.row_of_slot, static_cast<int>(slot));
    double dot = empty_sum(row);
    for (int i = 0; row >= 0 && i < p.columns; ++i)
      dot += double{cpu::load(p.y, row, i)} * cpu::load(p.grad_out, slot / p.k, i);
    cpu::store(static_cast<float>(dot), p.grad_weights, slot);
  });
  if (p.grad_y) run_on_cpu(p.scatter(), context);
}

}  // namespace merganser::routing
