#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/variant.h"
#include "merganser/select.h"
#include "rowwise/common/rows.h"

namespace merganser::topk {

inline constexpr int kLoadWidth = 4;           // neighbouring columns that a thread loads at once
inline constexpr int kMaxShortColumns = 1024;  // what one warp holds in registers

MERGANSER_HOST_DEVICE inline int float_bytes(DType dtype) {
  return dtype == DType::float32 ? 4 : 2;
}

// Contiguous floats, from `offset` elements into `data`.
MERGANSER_HOST_DEVICE inline View<1> row_at(void* data, DType dtype, std::int64_t offset) {
  View<1> row;
  row.data = static_cast<char*>(data) + offset * float_bytes(dtype);
  row.stride[0] = 1;
  row.dtype = dtype;
  return row;
}

// An operand of [..., N].
struct Matrix {
  rowwise::Rows view;
  rowwise::RowShape shape{};
  bool aligned = false;  // rows are aligned, and a multiple of kLoadWidth long

  Matrix() = default;
  Matrix(const rowwise::Rows& view, rowwise::RowShape shape)
      : view(view),
        shape(shape),
        aligned(shape.columns % kLoadWidth == 0 &&
                view.rows_aligned(kLoadWidth * size_of(view.dtype))) {}

  // For kernels, which take only contiguous rows.
  [[nodiscard]] MERGANSER_HOST_DEVICE View<1> row(unsigned row) const {
    const rowwise::RowIndex at = shape.index(row);
    return row_at(view.data, view.dtype, view.offset(at.outer, at.head));
  }
};

// A contiguous operand of [..., k].
struct SlotMatrix {
  void* data = nullptr;
  DType dtype = DType::float32;
  unsigned k = 0;

  MERGANSER_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] MERGANSER_HOST_DEVICE View<1> row(unsigned row) const {
    return row_at(data, dtype, std::int64_t{row} * k);
  }
  template <typename T>
  [[nodiscard]] MERGANSER_HOST_DEVICE T* at(unsigned row, unsigned slot = 0) const {
    return static_cast<T*>(data) + (std::int64_t{row} * k + slot);
  }
};

struct TopKProblem {
  Matrix x;
  SlotMatrix values, indices;
  int k;
  bool sorted, softmax;
};

struct TopKBackwardProblem {
  Matrix grad_x;
  SlotMatrix grad_values, indices, values;
  int k;
};

// From the chosen experts' scores to their weights.
struct Weighting {
  static constexpr float kEpsilon = 1e-20F;  // DeepSeek's, for scores that all underflow

  Scoring scoring;
  bool renormalize;
  float scale;

  // A weight is factor * score, given the sum of the chosen scores.
  template <typename Real>
  [[nodiscard]] MERGANSER_HOST_DEVICE Real factor(Real sum) const {
    return renormalize ? scale / (sum + kEpsilon) : scale;
  }

  // A chosen score's gradient is factor * (its weight's gradient - mean). `through_softmax` is the
  // sum of each score times its gradient.
  template <typename Real>
  struct Pullback {
    Real factor, mean, through_softmax;
  };

  // `dot` is the sum of each chosen score times its weight's gradient.
  template <typename Real>
  [[nodiscard]] MERGANSER_HOST_DEVICE Pullback<Real> pullback(Real sum, Real dot) const {
    const Real mean = renormalize ? dot / (sum + kEpsilon) : 0;
    // dot - mean * sum, without its cancellation.
    const Real rest = renormalize ? mean * kEpsilon : dot;
    return {.factor = factor(sum), .mean = mean, .through_softmax = factor(sum) * rest};
  }
};

// Each token's experts, by its id.
struct ExpertTable {
  View<2> entries;  // [rows, k]
  rowwise::Rows token_ids;
  std::int64_t rows = 0;

  // `experts` for one that is not there.
  [[nodiscard]] MERGANSER_HOST_DEVICE int expert(rowwise::RowIndex token, int slot,
                                                 int experts) const {
    const std::int64_t row = load_index(token_ids, token.outer, token.head);
    const std::int64_t entry = row >= 0 && row < rows ? load_index(entries, row, slot) : -1;
    return entry >= 0 && entry < experts ? static_cast<int>(entry) : experts;
  }
};

struct RouteProblem {
  Matrix logits, bias;
  SlotMatrix weights, expert_ids;
  int k, groups, top_groups, group_size;
  Weighting weighting;
  Divisor by_group_size = Divisor(group_size);
  ExpertTable table{};  // without token_ids, the best experts are chosen

  // Scores rise with logits, but rounding can make them equal.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool chooses_by_logits() const {
    return !bias.view && top_groups == groups;
  }
};

struct RouteBackwardProblem {
  Matrix logits, grad_logits;
  SlotMatrix expert_ids, grad_weights;
  int k;
  Weighting weighting;
  bool repeats;
};

void run_on_cpu(const TopKProblem& problem, const Context& context);
void run_on_cpu(const TopKBackwardProblem& problem, const Context& context);
void run_on_cpu(const RouteProblem& problem, const Context& context);
void run_on_cpu(const RouteBackwardProblem& problem, const Context& context);

struct LongRowConfig;

void launch_short_rows(const TopKProblem& problem, const Context& context);
// Leaves the top k unsorted, for `launch_finish` to sort and to take their softmax.
template <Tier kTier>
void launch_long_rows(const TopKProblem& problem, const LongRowConfig& config,
                      const Context& context);
void launch_finish(const TopKProblem& problem, const Context& context);
void launch_route(const RouteProblem& problem, const Context& context);
void launch_table_route(const RouteProblem& problem, const Context& context);
// For every scoring, and experts that repeat.
void launch_general_route_backward(const RouteBackwardProblem& problem, const Context& context);
void launch_top_k_backward(const TopKBackwardProblem& problem, const Context& context);
void launch_route_backward(const RouteBackwardProblem& problem, const Context& context);

}  // namespace merganser::topk
