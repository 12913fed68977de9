#pragma once

#include <cfloat>

#include "device/math.cuh"
#include "rowwise/fragment.cuh"

namespace merganser::rowwise {

// The sum of exp(x - largest). `largest` starts finite, so elements of -inf count as absent.
struct Exponentials {
  float largest = -FLT_MAX;
  float sum = 0;

  // Returns exp(x - largest) of each element.
  template <typename T, typename L>
  __device__ Floats<L> add(const Fragment<T, L>& x) {
    const float before = largest;
    largest = fmaxf(largest, x.largest());
    const auto relatives = Floats<L>::from([&](int i) { return relative(x[i]); });
    sum *= relative(before);
    Share<L>::for_each([&](int i) { sum += relatives[i]; });
    return relatives;
  }

  // Subtracting first is exact near the largest, however large that is.
  [[nodiscard]] __device__ float relative(float x) const {
    return fast_exp2((x - largest) * kLog2E);
  }

  [[nodiscard]] __device__ float probability(float x) const {
    return relative(x) * fast_reciprocal(sum);
  }

  __device__ Exponentials operator+(const Exponentials& other) const {
    Exponentials both{fmaxf(largest, other.largest)};
    // A fused multiply-add would round the two sides differently.
    both.sum =
        __fmul_rn(sum, both.relative(largest)) + __fmul_rn(other.sum, both.relative(other.largest));
    return both;
  }
};

}  // namespace merganser::rowwise
