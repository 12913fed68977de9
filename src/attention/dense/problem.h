#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/mask.h"
#include "attention/scoring.h"
#include "core/nan_fill.h"
#include "core/variant.h"
#include "core/view.h"
#include "merganser/context.h"

// The checked forms of the operators in merganser/attention.h. Kernels take them by value.
namespace merganser::attention::dense {

// Of the GPU tiers, whose head sizes are also multiples of 8.
inline constexpr int kMaxHeadSize = 256;
// The checks keep heads * masks.strips(side, height) within this, for any height of 16 or more.
inline constexpr int kMaxStrips = 1 << 30;

// Any of batches, queries and keys may be zero; heads and head sizes are not. A view with no
// elements may have null data.
struct Inputs {
  View<4> q;  // [B, Tq, H, D]
  View<4> k;  // [B, Tk, HK, D]
  View<4> v;  // [B, Tk, HK, DV]
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;
  Scoring scoring;
  Masks masks;  // which also holds B, Tq and Tk

  // Query heads kv_head * group() and the next group() - 1 share keys and values.
  [[nodiscard]] MERGANSER_HOST_DEVICE int group() const { return heads / kv_heads; }

  // Whether the GPU tiers check their results for a NaN or an infinity that was hidden.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool hides_non_finite() const {
    return masks.query_segments || masks.blocks || scoring.bias;
  }
};

struct ForwardProblem : Inputs {
  View<4> out;  // [B, Tq, H, DV]; zeros for a row with no key
  View<3> lse;  // [B, H, Tq], float32, sink included, or -inf if there is nothing; may be absent

  // For bad boundaries, and so for one batch.
  MERGANSER_HOST_DEVICE void spoil(Team team) const {
    fill_all_nan(team, out, 1, masks.queries, heads, value_size);
    fill_all_nan(team, lse, 1, heads, masks.queries);
  }
};

// Gradients have their inputs' dtypes, and are zero wherever nothing is seen. Outside every packed
// sequence, all the inputs here may hold NaN.
struct BackwardProblem : Inputs {
  View<4> out, grad_out;
  View<3> lse;
  View<3> grad_lse;  // may be absent
  View<4> grad_q, grad_k, grad_v;
  View<4> grad_bias;   // may be absent; an axis with stride 0 is summed over
  View<1> grad_sinks;  // may be absent

  MERGANSER_HOST_DEVICE void spoil(Team team) const {
    fill_all_nan(team, grad_q, 1, masks.queries, heads, head_size);
    fill_all_nan(team, grad_k, 1, masks.keys, kv_heads, head_size);
    fill_all_nan(team, grad_v, 1, masks.keys, kv_heads, value_size);
    fill_all_nan(team, grad_bias, 1, heads, masks.queries, masks.keys);
    fill_all_nan(team, grad_sinks, heads);
  }
  bool deterministic = false;  // otherwise grad_q may be summed in any order
};

// Each tier has the same entry points. workspace_size looks at shapes and options only, never at
// pointers or strides: while JAX traces, every view is null and so looks absent. An operator's
// workspace is the largest of its tiers'.

namespace cpu_tier {
void run(const ForwardProblem& problem, const Context& context);
void run(const BackwardProblem& problem, const Context& context);
}  // namespace cpu_tier

namespace portable {
Refusal refusal(const ForwardProblem& problem);
Refusal refusal(const BackwardProblem& problem);
std::size_t workspace_size(const ForwardProblem& problem);
std::size_t workspace_size(const BackwardProblem& problem);
void run(const ForwardProblem& problem, const Context& context);
void run(const BackwardProblem& problem, const Context& context);
}  // namespace portable

namespace hopper {
Refusal refusal(const ForwardProblem& problem);
Refusal refusal(const BackwardProblem& problem);
std::size_t workspace_size(const ForwardProblem& problem);
std::size_t workspace_size(const BackwardProblem& problem);
void run(const ForwardProblem& problem, const Context& context);
void run(const BackwardProblem& problem, const Context& context);
}  // namespace hopper

// What every GPU tier needs: a 16-bit dtype, head sizes that are multiples of 8 up to kMaxHeadSize,
// and rows that are contiguous and aligned to 16 bytes. The front ends copy inputs that are not.
Refusal tensor_core_refusal(const ForwardProblem& problem);
Refusal tensor_core_refusal(const BackwardProblem& problem);

// The last passes of every GPU tier's forward. Their products multiply hidden values by zero, which
// keeps a NaN; this computes such rows again.
void finish_output(const ForwardProblem& problem, const Context& context);

// The last step of finish_output and of finish_gradients.
void mark_bad_boundaries(const ForwardProblem& problem, const Context& context);
void mark_bad_boundaries(const BackwardProblem& problem, const Context& context);

// Up to here, the rounding of a float32 lse changes a probability by about 1e-4. The backward pass
// finds the maximum and the sum of a row with a larger one again.
inline constexpr float kLargeLse = 1024;

MERGANSER_HOST_DEVICE inline bool is_large_lse(float lse, float limit = kLargeLse) {
  return lse > limit || (lse < -limit && lse != -INFINITY);
}

// Of a strip of queries, in one word: the flag takes the last bit of the float.
class StripSummary {
 public:
  MERGANSER_HOST_DEVICE StripSummary(float sink_share, bool has_large_rows)
      : bits_((std::bit_cast<std::uint32_t>(sink_share) & ~1U) | (has_large_rows ? 1U : 0U)) {}

  // What it adds to the sink's gradient.
  [[nodiscard]] MERGANSER_HOST_DEVICE float sink_share() const {
    return std::bit_cast<float>(bits_ & ~1U);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_large_rows() const { return (bits_ & 1U) != 0; }

 private:
  std::uint32_t bits_;
};

// What a backward kernel needs of each query, laid out by strips so that every strip of `height`
// queries is aligned and whole: [H, masks.strips(Rows::queries, height), height]. A query that has
// no key, has a large lse, or is not of the strip's sequence, has lse = +inf and row_sum = 0.
struct RowTerms {
  float* lse = nullptr;               // in base 2
  float* row_sum = nullptr;           // sum(grad_out * out) - grad_lse
  StripSummary* summaries = nullptr;  // [H, strips]
  int height = 0;
  int strips = 0;

  // `height` is a multiple of 16, and `memory` is aligned to 16 bytes. So is what follows `bytes`.
  static std::size_t bytes(const Inputs& inputs, int height) {
    const std::size_t count =
        std::size_t{1} * inputs.heads * inputs.masks.strips(Rows::queries, height);
    return (2 * count * height + ceil_div<std::size_t>(count, 4) * 4) * sizeof(float);
  }
  static RowTerms in(void* memory, const Inputs& inputs, int height) {
    const int strips = inputs.masks.strips(Rows::queries, height);
    const std::int64_t count = std::int64_t{inputs.heads} * strips * height;
    auto* floats = static_cast<float*>(memory);
    return {floats, floats + count, reinterpret_cast<StripSummary*>(floats + 2 * count), height,
            strips};
  }

  // Of a strip's first query. Later strips of the same sequence follow on.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t offset(int head, int strip) const {
    return (std::int64_t{head} * strips + strip) * height;
  }
};

// The first pass of every GPU tier's backward: fills in `terms`, and zeroes `cleared` (accumulators
// and counters), which is aligned to 16 bytes at both ends.
void prepare_rows(const BackwardProblem& problem, const RowTerms& terms,
                  std::span<std::byte> cleared, const Context& context);

// The last passes of every GPU tier's backward. They add the part of the rows with a large lse,
// repair what a hidden NaN has spoilt, and write grad_bias and grad_sinks if those are wanted.
void finish_gradients(const BackwardProblem& problem, const RowTerms& terms,
                      const Context& context);

// Its first three, in order. The sums are in a fixed order, and the bias has a pass of its own so
// that the tiers' kernels never store a gradient of the scores.
void renormalise_large_rows(const BackwardProblem& problem, const RowTerms& terms,
                            const Context& context);
void sum_sink_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context);
void sum_bias_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context);

}  // namespace merganser::attention::dense
