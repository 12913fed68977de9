#pragma once

#include <cfloat>

#include "device/activations.cuh"
#include "device/convert.cuh"
#include "device/math.cuh"
#include "gemm/loss/steps.h"

// What the epilogue leaves in G for the row kernels.
//
// A patch of a row holds slope 2^(log2(e) z - offset), with 0 for the target. The offset follows
// from the patch's log-sum, so that is all that is stored beside it. bfloat16 has the range of
// float32, so there the offset is 0 for all but extreme logits. Then the patches of a row agree
// without having heard of each other, and the row needs no second pass.
namespace merganser::matmul::loss {

// Log-sums up to this size need no maximum to be taken out first.
inline constexpr float kSafeLogSum = 60;

// It is finite even for an empty sum.
__device__ inline float patch_offset(float log_sum, DType dtype) {
  const bool unshifted = dtype == DType::bfloat16 && fabsf(log_sum) <= kSafeLogSum;
  return unshifted ? 0 : fmaxf(log_sum, -FLT_MAX);
}

// With both options, an entry needs its slope apart from its probability, so the slope waits until
// G is rewritten.
MERGANSER_HOST_DEVICE inline bool defers_slope(const Labels& labels) {
  return labels.softcap != 0 && labels.smoothing != 0;
}

// Until then, G holds the logits themselves if a low cap keeps their rounding small. Under a higher
// one it holds the exponentials, whose logarithms give the slopes.
MERGANSER_HOST_DEVICE inline bool stores_logits(const Chunk& chunk) {
  const float highest_cap = chunk.gradient.dtype == DType::float16 ? 16 : 4;
  return defers_slope(chunk.labels) && chunk.labels.softcap <= highest_cap;
}

// Of G as the epilogue leaves it. Those logarithms need the range of bfloat16.
MERGANSER_HOST_DEVICE inline DType stored_dtype(const Chunk& chunk) {
  return defers_slope(chunk.labels) && !stores_logits(chunk) ? DType::bfloat16
                                                             : chunk.gradient.dtype;
}

// A logit of -inf stays hidden.
__device__ inline float capped(float logit, const Labels& labels) {
  const float z = device::softcapped(logit, labels.softcap);
  return logit == -INFINITY ? logit : z;
}

// NaN for a target out of range.
__device__ inline float class_weight(const Labels& labels, int index) {
  if (index < 0) return NAN;
  return labels.class_weight ? device::load_float(labels.class_weight, 0, 0, 0, index) : 1;
}

// From the epilogue's sums and patches to the chunk's results.
void finish_rows(const Product& logits, const Chunk& chunk, const Context& context);
// Its last step: the results of the rows past kLargestFloatLogSumExp.
void rescore_large_rows(const Product& logits, const Chunk& chunk, const Context& context);

}  // namespace merganser::matmul::loss
