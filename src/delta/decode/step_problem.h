#pragma once

#include "delta/decode/problem.h"
#include "merganser/rowwise.h"

namespace merganser::delta {

inline constexpr int kMaxConvWidth = 4;
// The norm needs a whole head, and a block's registers hold no larger one.
inline constexpr int kMaxStepHeadSize = 128;

// A checked call of either rule's fused step. Its q, k and v come out of the convolution, so they
// have a dtype but no data.
struct StepProblem : DecodeProblem {
  View<3> qkv;
  View<2> conv_weight;
  View<1> conv_bias;
  View<3> conv_state;
  View<1> norm_weight;
  View<4> norm_gate;
  int conv_width;
  int conv_columns;  // of the pool
  float eps;
  GateActivation gate_activation;

  // Where k and v begin in a row of qkv, and where it ends.
  [[nodiscard]] MERGANSER_HOST_DEVICE int first_k() const { return key_heads * key_size; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int first_v() const { return 2 * first_k(); }
  [[nodiscard]] MERGANSER_HOST_DEVICE int channels() const {
    return first_v() + heads * value_size;
  }

  // With a table of slots, any token may be the last to be accepted.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_speculative() const {
    return slots.writes_every_token;
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): callers are templates
  MERGANSER_HOST_DEVICE void spoil(int row, Interval part, Team team) const {
    DecodeProblem::spoil(row, part, team);
    fill_nan(team, conv_state, slots.slot(row), Interval{0, conv_columns}, Interval{0, channels()});
  }
};

void step_cpu(const StepProblem& problem, const Context& context);
void step_sm80(const StepProblem& problem, const Context& context);

}  // namespace merganser::delta
