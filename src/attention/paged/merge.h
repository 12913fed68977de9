#pragma once

#include <cstdint>

#include "core/view.h"
#include "merganser/context.h"

namespace merganser::attention::paged {

struct Attended {
  View<4> out;  // [B, T, H, D]
  View<3> lse;  // [B, T, H]
};

// A checked call of merge_attention.
struct MergeProblem {
  Attended a, b, merged;
  std::int64_t batches;
  std::int64_t tokens;
  std::int64_t heads;
  int size;

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t rows() const { return batches * tokens * heads; }
};

void merge_cpu(const MergeProblem& problem, const Context& context);
void merge_sm80(const MergeProblem& problem, const Context& context);

}  // namespace merganser::attention::paged
