#pragma once

#include <cstdint>

#include "core/view.h"
#include "merganser/context.h"

namespace merganser::attention::merge {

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

void run_on_cpu(const MergeProblem& problem, const Context& context);

namespace sm80 {
void run(const MergeProblem& problem, const Context& context);
}  // namespace sm80

}  // namespace merganser::attention::merge
