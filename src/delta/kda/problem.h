#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/view.h"
#include "merganser/context.h"
#include "merganser/delta.h"

namespace merganser::delta {

inline constexpr float kL2NormEpsilon = 1e-6F;

struct TokenRange {
  int batch;
  int begin;
  int length;
};

// A checked call of kda, as every tier takes it.
struct KdaProblem {
  View<4> q, k, v, g, out;
  View<3> beta;
  View<1> a_log;
  View<2> dt_bias;
  View<4> initial_state, final_state;  // indexed [N, HV, V, K], whichever way they lie
  View<1> cu_seqlens;
  bool packed;  // whether there are cu_seqlens; a workspace query has no pointers to tell by

  int batches;
  int tokens;
  int sequences;
  int heads;  // value heads
  int key_heads;
  int key_size;
  int value_size;

  float scale;
  float lower_bound;
  Gate gate;
  bool l2norm;
  bool beta_sigmoid;

  [[nodiscard]] MERGANSER_HOST_DEVICE int key_head(int head) const {
    return head / (heads / key_heads);
  }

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
