#pragma once

#include <cfloat>

#include "device/math.cuh"
#include "rowwise/common/fragment.cuh"

namespace merganser::rowwise {

// The running max and the sum of exp(x - max). `max` starts finite, so elements of -inf count as
// absent.
struct OnlineSoftmax {
  float max = -FLT_MAX;
  float sum = 0;

  // Returns exp(x - max) of each element.
  template <typename T, typename L>
  __device__ Floats<L> add(const Fragment<T, L>& x) {
    const float before = max;
    max = fmaxf(max, x.max());
    const auto exps = Floats<L>::from([&](int i) { return shifted_exp(x[i]); });
    sum *= shifted_exp(before);
    ThreadSlice<L>::for_each([&](int i) { sum += exps[i]; });
    return exps;
  }

  // Subtracting first is exact near the max, however large that is.
  [[nodiscard]] __device__ float shifted_exp(float x) const {
    return fast_exp2((x - max) * kLog2E);
  }

  [[nodiscard]] __device__ float probability(float x) const {
    return shifted_exp(x) * fast_reciprocal(sum);
  }

  __device__ OnlineSoftmax operator+(const OnlineSoftmax& other) const {
    OnlineSoftmax both{fmaxf(max, other.max)};
    // A fused multiply-add would round the two sides differently.
    both.sum =
        __fmul_rn(sum, both.shifted_exp(max)) + __fmul_rn(other.sum, both.shifted_exp(other.max));
    return both;
  }
};

}  // namespace merganser::rowwise
