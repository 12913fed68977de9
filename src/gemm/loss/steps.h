#pragma once

#include "gemm/loss/terms.h"
#include "merganser/linear_cross_entropy.h"

// The steps besides plain products, as passes.h calls them.
namespace merganser::matmul::loss {

// The columns of logits that an epilogue sees at once.
inline constexpr int kPatchColumns = 64;
static_assert(padded_classes(1) == kPatchColumns);

// What a row of G still needs, once all its patches are known. See sm80/rows.cu.
struct Rewrite {
  enum class Extent : std::uint8_t { nothing, shifted_patches, everything, zeros };

  Extent extent;
  int target;
  // Entry c becomes slope(c) (prob_factor 2^(log2(e) z(c) - offset) - smooth_factor w(c)).
  float offset;
  float prob_factor;
  float smooth_factor;
};

// Tokens that are scored together.
struct Chunk {
  Labels labels;
  const Totals* totals;

  // The results, each optional. The logits' gradient is grad_loss row_scale G, row by row.
  PerToken losses;
  Matrix gradient;  // G, with zeros up to a whole patch
  PerToken row_scale;

  // What the GPU's kernels tell each other.
  float* log_sums;       // [patch][token], in base 2 and without the target
  float* weighted_sums;  // likewise, for smoothing
  float* target_logits;  // and once they are used, the log-sum-exps
  Rewrite* rewrites;

  [[nodiscard]] MERGANSER_HOST_DEVICE int patches() const {
    return ceil_div(labels.classes, kPatchColumns);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t patch_start(int patch) const {
    return std::int64_t{patch} * labels.tokens;
  }
};

// Multiplies out the logits, and turns them into the chunk's results.
template <Tier kTier>
void score(const Product& logits, const Chunk& chunk, const Context& context);
template <>
void score<Tier::cpu>(const Product&, const Chunk&, const Context&);
template <>
void score<Tier::sm80>(const Product&, const Chunk&, const Context&);
template <>
void score<Tier::sm90>(const Product&, const Chunk&, const Context&);
template <>
void score<Tier::sm120>(const Product&, const Chunk&, const Context&);

// What each row of G is to be multiplied by.
struct Factors {
  int tokens;
  PerToken grad_loss;  // 1 if it is absent
  PerToken row_scale;
  float* of_rows;  // their product
  // For float16, whose range could not hold x times a factor: the largest magnitude, and each
  // factor over that.
  float* largest;
  float* relative;

  [[nodiscard]] MERGANSER_HOST_DEVICE float factor(std::int64_t token) const {
    return absorbing_product(grad_loss ? *grad_loss.at<float>(token) : 1,
                             *row_scale.at<float>(token));
  }
};

// to = from factors, by absorbing_product. `from` is in float32 or in the dtype of `to`.
struct RowScaling {
  int rows;
  int columns;
  Matrix from;
  PerToken factors;
  Matrix to;
};

// These choose a step's implementation. One set of kernels serves every card.
struct OnCpu {};
struct OnGpu {
  const Context& context;
};

void find_totals(const Labels& labels, Totals* totals, OnCpu);
void find_totals(const Labels& labels, Totals* totals, OnGpu gpu);
void sum_losses(const float* losses, int tokens, const Totals* totals, float* loss, OnCpu);
void sum_losses(const float* losses, int tokens, const Totals* totals, float* loss, OnGpu gpu);
void find_factors(const Factors& factors, OnCpu);
void find_factors(const Factors& factors, OnGpu gpu);
void scale_rows(const RowScaling& scaling, OnCpu);
void scale_rows(const RowScaling& scaling, OnGpu gpu);

}  // namespace merganser::matmul::loss
