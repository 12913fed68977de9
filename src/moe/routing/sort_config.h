#pragma once

#include <cstddef>

#include "core/workspace.h"
#include "moe/routing/problem.h"

// The GPU's stable counting sort. Keys lie in [0, limit], where `limit` stands for every entry that
// names nothing, and so those sort last.
namespace merganser::routing {

inline constexpr int kMaxSortWarps = 16;

// One pass. Each warp takes a range of neighbouring slots, and has a counter for each bin.
struct SortShape {
  int slots, bins;
  int blocks, warps, slots_per_warp;

  SortShape(int slots, int bins);

  // Blocks read each other's histograms, which an earlier launch writes. A single block needs none.
  [[nodiscard]] std::size_t block_histogram_size() const { return blocks > 1 ? blocks * bins : 0; }
};

// An LSD radix sort of the slots by the row that they name.
struct RadixSortConfig {
  int passes, digit_bits;
  SortShape shape;

  explicit RadixSortConfig(const ScatterProblem& problem);
};

struct RadixSortWorkspace {
  WorkspaceCarver carver;
  int* starts;
  int* block_histograms;
  int* pairs[2];  // keys and then slots; a pass reads one buffer and writes the other

  explicit RadixSortWorkspace(const ScatterProblem& problem, void* memory = nullptr);
};

// Row r is named by slots[starts[r]] ... slots[starts[r + 1] - 1], which rise.
struct Segments {
  const int* starts = nullptr;
  const int* slots = nullptr;
};

// The result lies in the workspace.
Segments sort_into_segments(const ScatterProblem& problem, const Context& context);

}  // namespace merganser::routing
