#pragma once

#include <cfloat>

#include "device/math.cuh"
#include "device/vector.cuh"

namespace merganser::rowwise {

// The sum of exp(x - largest). `largest` starts finite, so elements of -inf count as absent.
struct Exponentials {
  float largest = -FLT_MAX;
  float sum = 0;

  // Subtracting first is exact near the largest, however large that is.
  [[nodiscard]] __device__ float relative(float x) const {
    return device::fast_exp2((x - largest) * device::kLog2E);
  }

  __device__ void add(const device::Vector<float>& x) {
    const float before = largest;
#pragma unroll
    for (int j = 0; j < device::Vector<float>::kWidth; ++j) largest = fmaxf(largest, x[j]);
    sum *= relative(before);
#pragma unroll
    for (int j = 0; j < device::Vector<float>::kWidth; ++j) sum += relative(x[j]);
  }

  __device__ Exponentials operator+(const Exponentials& other) const {
    Exponentials both{fmaxf(largest, other.largest)};
    both.sum = sum * both.relative(largest) + other.sum * both.relative(other.largest);
    return both;
  }
};

}  // namespace merganser::rowwise
