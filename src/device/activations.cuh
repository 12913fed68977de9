#pragma once

#include "device/math.cuh"

// Activations from single-instruction maths.
namespace merganser::device {

// sigmoid(x ln 2). Not by tanh.approx, whose absolute error would swamp the far negative tail.
__device__ inline float sigmoid_base2(float x) { return fast_reciprocal(1.0F + fast_exp2(-x)); }

__device__ inline float sigmoid(float x) { return sigmoid_base2(x * kLog2E); }

// The derivative of the sigmoid at x ln 2, which keeps its digits in both tails.
__device__ inline float sigmoid_slope_base2(float x) {
  const float tail = fast_exp2(-fabsf(x));
  return tail * fast_reciprocal((1 + tail) * (1 + tail));
}

// Within 1e-6 relative, and with no branch. Near zero the exponential would cancel, so the series
// takes over there.
__device__ inline float fast_tanh(float x) {
  const float square = x * x;
  float series = 62.0F / 2835;
  series = series * square - 17.0F / 315;
  series = series * square + 2.0F / 15;
  series = series * square - 1.0F / 3;
  const float far = copysignf(1 - 2 * sigmoid_base2(-2 * kLog2E * fabsf(x)), x);
  return square < 0.1F ? series * square * x + x : far;
}

// log2(1 + 2^x), which is softplus(x ln 2) / ln 2, within 7e-5 relative, tails included.
__device__ inline float softplus_base2(float x) {
  const float e = fast_exp2(-fabsf(x));
  // A minimax fit of log(1 + e) / e on [0, 1].
  float ratio = 0.043104731F * kLog2E;
  ratio = ratio * e - 0.16136009F * kLog2E;
  ratio = ratio * e + 0.30922300F * kLog2E;
  ratio = ratio * e - 0.49777418F * kLog2E;
  ratio = ratio * e + kLog2E;
  return ratio * e + fmaxf(x, 0.0F);
}

// softcap tanh(logit / softcap)
__device__ inline float softcapped(float logit, float softcap) {
  return softcap * fast_tanh(logit * fast_reciprocal(softcap));
}

}  // namespace merganser::device
