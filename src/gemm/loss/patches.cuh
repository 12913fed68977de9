#pragma once

#include <cfloat>

#include "device/convert.cuh"
#include "device/math.cuh"
#include "device/softcap.cuh"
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

// With both options, an entry needs its slope apart from its probability, so G holds the logits.
__device__ inline bool stores_logits(const Labels& labels) {
  return labels.softcap != 0 && labels.smoothing != 0;
}

// NaN for a target out of range.
__device__ inline float class_weight(const Labels& labels, int index) {
  if (index < 0) return NAN;
  return labels.class_weight ? device::load_float(labels.class_weight, 0, 0, 0, index) : 1;
}

// From the epilogue's sums and patches to the chunk's results.
void finish_rows(const Chunk& chunk, const Context& context);

}  // namespace merganser::matmul::loss
