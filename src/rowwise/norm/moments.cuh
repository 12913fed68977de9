#pragma once

#include <cmath>

#include "device/activations.cuh"
#include "rowwise/common/fragment.cuh"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/norm/problem.h"

namespace merganser::rowwise {

// Of a row x, and for the backward pass also of a second row y. RMSNorm takes both means to be
// zero.
template <bool kCentred>
struct Moments {
  // The mean of x is their sum, which at a large offset no one float could hold.
  float pivot = 0;
  float offset = 0;
  float mean_of_y = 0;
  float variance = 0;
  float covariance = 0;

  // Rounding may leave a constant row's variance just below zero. One that has overflowed gives
  // NaN, not a row of zeros.
  [[nodiscard]] __device__ float inverse_deviation(float eps) const {
    return rsqrtf(fabsf(variance) + fmaf(variance, 0, eps));
  }

  // (x - mean) factor
  [[nodiscard]] __device__ float normalised(float x, float factor) const {
    return kCentred ? fmaf(x - pivot, factor, -offset * factor) : x * factor;
  }
};

// One-pass moments, from sums about zero. Only if the mean proves so large that it would
// cancel the variance away is the row summed again, about that mean, and at most once more about a
// better one.
template <bool kCentred, bool kJoint>
class MomentReducer {
  static constexpr int kRows = kJoint ? 2 : 1;

 public:
  // The sums of x x and x y, and then of x and y.
  using Totals = Sums<kCentred ? 2 * kRows : kRows>;

  __device__ explicit MomentReducer(const RowShape& shape) : shape_(shape) {}

  // Elements that the thread does not have must be zeros.
  template <typename L>
  __device__ void add(Totals& totals, const Elements<L>& x, const auto& y,
                      const ThreadSlice<L>& slice) const {
    slice.for_each([&](int i) {
      const float deviation = kCentred ? x[i] - (slice.has(i) ? pivot_ : 0) : x[i];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float value = row == 0 ? deviation : y[i];
        totals.values[row] += deviation * value;
        if constexpr (kCentred) totals.values[kRows + row] += value;
      }
    });
  }

  // For RowGroup::reduce.
  __device__ bool accept(const Totals& totals) {
    if constexpr (!kCentred) return true;
    constexpr float kMaxCancellation = 4;  // about two bits
    constexpr int kMaxRetries = 2;
    const Moments<kCentred> found = moments(totals);
    const float margin = kMaxCancellation * fabsf(found.variance) - found.offset * found.offset;
    // An overflow may pass too, once the mean is taken out.
    const bool cancels = !(margin >= 0 && margin < INFINITY) && retries_ < kMaxRetries;
    if (cancels) pivot_ += found.offset;
    ++retries_;
    return __all_sync(kAllLanes, !cancels);
  }

  [[nodiscard]] __device__ Moments<kCentred> moments(const Totals& totals) const {
    const float per_column = fast_reciprocal(static_cast<float>(shape_.columns));
    const auto average = [&](int sum) { return totals.values[sum] * per_column; };
    Moments<kCentred> found{.variance = average(0), .covariance = kJoint ? average(kRows - 1) : 0};
    if constexpr (kCentred) {
      found.pivot = pivot_;
      found.offset = average(kRows);
      found.mean_of_y = kJoint ? average(2 * kRows - 1) : 0;
      found.variance -= found.offset * found.offset;
      found.covariance -= found.offset * found.mean_of_y;
    }
    return found;
  }

 private:
  const RowShape& shape_;
  float pivot_ = 0;
  int retries_ = 0;
};

// Calls use(weight + weight_offset), or use(1) if there is no weight.
__device__ void with_scales(const NormInputs& p, const auto& slice, auto&& use) {
  if (!p.weight) return use(slice.map([](int) { return 1.0F; }));
  with_weights(p.weight, slice, [&](const auto& weights) {
    use(slice.map([&](int i) { return weights[i] + p.weight_offset; }));
  });
}

template <typename L>
__device__ void add_bias(Floats<L>& y, const NormInputs& p, const ThreadSlice<L>& slice) {
  with_weights(p.bias, slice,
               [&](const auto& bias) { y = slice.map([&](int i) { return y[i] + bias[i]; }); });
}

// A gate's activation, and its derivative.
struct GateValue {
  float value;
  float slope;

  __device__ GateValue(float gate, GateActivation activation) {
    const float sigmoid = device::sigmoid(gate);
    const bool silu = activation == GateActivation::silu;
    value = silu ? gate * sigmoid : sigmoid;
    slope = value * (1 - sigmoid) + (silu ? sigmoid : 0);
  }
};

template <typename L>
__device__ void apply_gate(Floats<L>& y, const NormInputs& p, const ThreadSlice<L>& slice) {
  const Elements<L> gate = load(p.gate, slice);
  y = slice.map([&](int i) { return y[i] * GateValue(gate[i], p.activation).value; });
}

}  // namespace merganser::rowwise
