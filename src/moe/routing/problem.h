#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/row_index.h"
#include "core/view.h"
#include "merganser/context.h"

// The checked forms of the operators in merganser/routing.h, which larger operators may also fill
// in and run. What belongs to a slot lies flat, with token t's at t k ... t k + k - 1. All matrices
// of a problem have one dtype. Only the GPU uses a workspace, which it takes from the context.
namespace merganser::routing {

// Of slots, rows and columns, and of a matrix's rows times its spans of kNarrowestSpan columns.
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;
inline constexpr int kNarrowestSpan = 128;
inline constexpr int kMaxSortedExperts = 4096;

// As index_below, but it tells an entry that is too large from padding.
inline constexpr int kBadRow = -2;
MERGANSER_HOST_DEVICE inline int named_row(int rows, const View<1>& indices, int position) {
  const std::int64_t index = load_index(indices, position);
  if (index < 0) return -1;
  return index < rows ? static_cast<int>(index) : kBadRow;
}

// Where a sum over a named row starts.
MERGANSER_HOST_DEVICE inline float empty_sum(int row) { return row == kBadRow ? NAN : 0.0F; }

// The row_of_slot of a slot that names no expert. A bad id gives a bad index for a combine.
MERGANSER_HOST_DEVICE inline int row_of_unsorted(int named_expert) {
  return named_expert == kBadRow ? INT32_MAX : -1;
}

struct ExpertSortProblem {
  int tokens, k, experts;
  View<1> expert_ids;
  View<1> token_of_row, row_of_slot, group_sizes;  // int32
};

struct GatherProblem {
  int slots, rows, columns;
  View<2> x;  // [rows, columns]
  View<1> indices;
  View<2> out;  // [slots, columns]
};

// With no weights, this is the gradient of a gather by token_of_row.
struct CombineProblem {
  int tokens, k, rows, columns;
  View<2> y;  // [rows, columns]
  View<1> row_of_slot;
  View<1> weights{};
  View<2> out;  // [tokens, columns]
};

// The transpose of a combine: each slot adds its token's row, weighted, to the row that it names.
struct ScatterProblem {
  int tokens, k, rows, columns;
  View<2> x;  // [tokens, columns]
  View<1> row_of_slot;
  View<1> weights{};
  View<2> out;  // [rows, columns]
};

// Either gradient may be absent.
struct CombineBackwardProblem {
  int tokens, k, rows, columns;
  View<2> grad_out;  // [tokens, columns]
  View<2> y{};
  View<1> row_of_slot;
  View<1> weights{};
  View<1> token_of_row{};
  View<2> grad_y{};  // it may be y itself
  View<1> grad_weights{};
  // Whether grad_y takes a scatter. Otherwise it takes token_of_row, and no workspace.
  bool scatters = false;

  [[nodiscard]] ScatterProblem scatter() const {
    return {tokens, k, rows, columns, grad_out, row_of_slot, weights, grad_y};
  }
};

std::size_t workspace_size(const ExpertSortProblem& problem);
std::size_t workspace_size(const ScatterProblem& problem);
inline std::size_t workspace_size(const CombineBackwardProblem& problem) {
  return problem.scatters ? workspace_size(problem.scatter()) : 0;
}

void run_on_cpu(const ExpertSortProblem& problem, const Context& context);
void run_on_cpu(const GatherProblem& problem, const Context& context);
void run_on_cpu(const CombineProblem& problem, const Context& context);
void run_on_cpu(const ScatterProblem& problem, const Context& context);
void run_on_cpu(const CombineBackwardProblem& problem, const Context& context);

void run_on_gpu(const ExpertSortProblem& problem, const Context& context);
void run_on_gpu(const GatherProblem& problem, const Context& context);
void run_on_gpu(const CombineProblem& problem, const Context& context);
void run_on_gpu(const ScatterProblem& problem, const Context& context);
void run_on_gpu(const CombineBackwardProblem& problem, const Context& context);

}  // namespace merganser::routing
