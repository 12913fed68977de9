#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/dense/problem.h"

// A checked call of attention_backward, and what its GPU tiers share.
namespace merganser::attention::dense_backward {

using dense::Inputs;
using dense::kMaxHeadSize;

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

// Up to here, the rounding of a float32 lse changes a probability by about 1e-4. The backward pass
// finds the maximum and the sum of a row with a larger one again.
inline constexpr float kLargeLse = 1024;

MERGANSER_HOST_DEVICE inline bool is_large_lse(float lse, float limit = kLargeLse) {
  return lse > limit || (lse < -limit && lse != -INFINITY);
}

// Of a row block of queries, in one word: the flag takes the last bit of the float.
class RowBlockSummary {
 public:
  MERGANSER_HOST_DEVICE RowBlockSummary(float grad_sink, bool has_large_rows)
      : bits_((std::bit_cast<std::uint32_t>(grad_sink) & ~1U) | (has_large_rows ? 1U : 0U)) {}

  // What it adds to the sink's gradient.
  [[nodiscard]] MERGANSER_HOST_DEVICE float grad_sink() const {
    return std::bit_cast<float>(bits_ & ~1U);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_large_rows() const { return (bits_ & 1U) != 0; }

 private:
  std::uint32_t bits_;
};

// What a backward kernel needs of each query, laid out so that every row block of `height` queries
// is aligned and whole: [H, masks.row_blocks(Rows::queries, height), height]. A query that has no
// key, has a large lse, or is not of the row block's sequence, has lse = +inf and delta = 0.
struct RowTerms {
  float* lse = nullptr;                  // in base 2
  float* delta = nullptr;                // sum(grad_out * out) - grad_lse
  RowBlockSummary* summaries = nullptr;  // [H, row blocks]
  int height = 0;
  int row_blocks = 0;

  // `height` is a multiple of 16, and `memory` is aligned to 16 bytes. So is what follows `bytes`.
  static std::size_t bytes(const Inputs& inputs, int height) {
    const std::size_t count =
        std::size_t{1} * inputs.heads * inputs.masks.row_blocks(Rows::queries, height);
    return (2 * count * height + ceil_div<std::size_t>(count, 4) * 4) * sizeof(float);
  }
  static RowTerms in(void* memory, const Inputs& inputs, int height) {
    const int row_blocks = inputs.masks.row_blocks(Rows::queries, height);
    const std::int64_t count = std::int64_t{inputs.heads} * row_blocks * height;
    auto* floats = static_cast<float*>(memory);
    return {floats, floats + count, reinterpret_cast<RowBlockSummary*>(floats + 2 * count), height,
            row_blocks};
  }

  // Of a row block's first query. Later row blocks of the same sequence follow on.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t offset(int head, int row_block) const {
    return (std::int64_t{head} * row_blocks + row_block) * height;
  }
};

namespace cpu_tier {
void run(const BackwardProblem& problem, const Context& context);
}  // namespace cpu_tier

namespace sm80 {

// Of the RowTerms' row blocks: a multiple of the queries that a row block of keys takes at a time.
inline constexpr int kTermsHeight = 64;

void run(const BackwardProblem& problem, const Context& context);

// The first pass of every GPU tier's backward: fills in `terms`, and zeroes `cleared` (accumulators
// and counters), which is aligned to 16 bytes at both ends.
void preprocess(const BackwardProblem& problem, const RowTerms& terms, std::span<std::byte> cleared,
                const Context& context);

// The last passes of every GPU tier's backward. They add the part of the rows with a large lse,
// repair what a hidden NaN has reached, and write grad_bias and grad_sinks if those are wanted.
void finish_gradients(const BackwardProblem& problem, const RowTerms& terms,
                      const Context& context);

// Three of those. The sums are in a fixed order, and the bias has a pass of its own so that the
// main kernels never store a gradient of the scores.
void sum_sink_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context);
void sum_bias_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context);

void mark_bad_boundaries(const BackwardProblem& problem, const Context& context);
}  // namespace sm80

namespace sm90 {
void run(const BackwardProblem& problem, const Context& context);
}  // namespace sm90

}  // namespace merganser::attention::dense_backward
