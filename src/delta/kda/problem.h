#pragma once

#include <cstdint>

#include "delta/tokens.h"
#include "merganser/context.h"

namespace merganser::delta {

struct TokenRange {
  int batch;
  int begin;
  int length;
};

// A checked call of kda, as every tier takes it.
struct KdaProblem : Tokens {
  View<4> out;
  View<4> initial_state, final_state;  // indexed [N, HV, V, K], whichever way they lie
  View<1> cu_seqlens;
  bool packed;  // whether there are cu_seqlens; a workspace query has no pointers to tell by
  int sequences;
  bool batch_invariant;  // then no sequence is cut

  // Clamped, so that bad contents cannot lead outside the operands.
  [[nodiscard]] MERGANSER_HOST_DEVICE int boundary(int i) const {
    const std::int64_t value = load_index(cu_seqlens, i);
    if (value < 0) return 0;
    return value > tokens ? tokens : static_cast<int>(value);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE TokenRange range(int sequence) const {
    if (!packed) return {.batch = sequence, .begin = 0, .length = tokens};
    const int begin = boundary(sequence);
    const int end = boundary(sequence + 1);
    return {.batch = 0, .begin = begin, .length = end > begin ? end - begin : 0};
  }
};

void kda_cpu(const KdaProblem& problem, const Context& context);
void kda_sm80(const KdaProblem& problem, const Context& context);
void kda_sm90(const KdaProblem& problem, const Context& context);

}  // namespace merganser::delta
