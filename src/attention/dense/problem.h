#pragma once

#include "attention/common/mask.h"
#include "attention/common/scoring.h"
#include "core/nan_fill.h"
#include "core/view.h"
#include "merganser/context.h"

// A checked call of `attention`. Kernels take it by value.
namespace merganser::attention::dense {

// Of the GPU tiers, whose head sizes are also multiples of 8.
inline constexpr int kMaxHeadSize = 256;
// The checks keep heads * masks.row_blocks(side, height) within this, for any height of 16 or more.
inline constexpr int kMaxRowBlocks = 1 << 30;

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

  // GQA: query heads kv_head * group() and the next group() - 1 share keys and values.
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

namespace cpu_tier {
void run(const ForwardProblem& problem, const Context& context);
}  // namespace cpu_tier

namespace sm80 {
void run(const ForwardProblem& problem, const Context& context);

// The last passes of every GPU tier. The PV product multiplies hidden values by zero, which keeps a
// NaN; this computes such rows again, and then marks bad boundaries.
void finish_output(const ForwardProblem& problem, const Context& context);
void mark_bad_boundaries(const ForwardProblem& problem, const Context& context);
}  // namespace sm80

namespace sm90 {
void run(const ForwardProblem& problem, const Context& context);
}  // namespace sm90

}  // namespace merganser::attention::dense
