#pragma once

#include "device/math.cuh"
#include "rowwise/fragment.cuh"
#include "rowwise/norm/problem.h"

// The statistics of a norm. LayerNorm's are kept about their means and merged by Chan's formula,
// so that a large mean does not cancel the variance away.
namespace merganser::rowwise {

// Of x, and with kJoint also of a second row y.
template <bool kCentred, bool kJoint>
struct Moments;

template <bool kJoint>
struct Moments<false, kJoint> {
  float products[1 + kJoint]{};  // the sums of x x and x y

  [[nodiscard]] __device__ float mean(int /*of*/) const { return 0; }

  __device__ Moments operator+(Moments other) const {
#pragma unroll
    for (int i = 0; i <= kJoint; ++i) other.products[i] += products[i];
    return other;
  }

  // Columns that do not exist must hold zeros.
  template <typename X, typename Y>
  __device__ static Moments of(const X& x, const Y& y, auto /*share*/) {
    Moments moments;
    x.for_each([&](int i, int j) {
      moments.products[0] += x[i][j] * x[i][j];
      if constexpr (kJoint) moments.products[1] += x[i][j] * y[i][j];
    });
    return moments;
  }
};

template <bool kJoint>
struct Moments<true, kJoint> {
  float count = 0;
  float means[1 + kJoint]{};
  float products[1 + kJoint]{};

  [[nodiscard]] __device__ float mean(int of) const { return means[of]; }

  __device__ Moments operator+(const Moments& other) const {
    Moments both{count + other.count};
    const float share = other.count * fast_reciprocal(fmaxf(both.count, 1));
#pragma unroll
    for (int i = 0; i <= kJoint; ++i) {
      const float gap = other.means[i] - means[i];
      both.means[i] = means[i] + gap * share;
      both.products[i] =
          products[i] + other.products[i] + (other.means[0] - means[0]) * (gap * (count * share));
    }
    return both;
  }

  template <typename X, typename Y>
  __device__ static Moments of(const X& x, const Y& y, auto share) {
    // One pass, about one of the thread's own elements, which is near enough to their mean.
    float pivot = x[0][0];
    if constexpr (!decltype(share)::kIsRegular) {
#pragma unroll
      for (int j = 1; j < kVectorWidth; ++j) pivot = share.first == -j ? x[0][j] : pivot;
    }
    Moments moments;
#pragma unroll
    for (int i = 0; i < X::kCount; ++i) {
      if (share.empty(i)) continue;
      moments.count += static_cast<float>(share.count(i));
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) {
        const float deviation = share.kIsRegular || share.has(i, j) ? x[i][j] - pivot : 0;
        moments.means[0] += deviation;
        moments.products[0] += deviation * deviation;
        if constexpr (kJoint) {
          moments.means[1] += y[i][j];
          moments.products[1] += deviation * y[i][j];
        }
      }
    }
    const float sum = moments.means[0];
#pragma unroll
    for (int i = 0; i <= kJoint; ++i) {
      moments.means[i] *= fast_reciprocal(fmaxf(moments.count, 1));
      moments.products[i] -= sum * moments.means[i];
    }
    moments.means[0] += pivot;
    return moments;
  }
};

template <typename Statistic>
__device__ float inverse_deviation(const Statistic& moments, const NormInputs& p) {
  return rsqrtf(moments.products[0] * fast_reciprocal(static_cast<float>(p.shape.columns)) + p.eps);
}

// weight + weight_offset, or 1 if there is no weight.
__device__ Vector<float> load_scales(const NormInputs& p, RowIndex at, auto share) {
  if (!p.weight) return Vector<float>::from([](int) { return 1.0F; });
  const Vector<float> weights = load_weights(p.weight, at, share);
  return Vector<float>::from([&](int j) { return weights[j] + p.weight_offset; });
}

// A gate's activation, and its derivative.
struct Activated {
  float value;
  float slope;

  __device__ Activated(float gate, GateActivation activation) {
    const float sigmoid = sigmoid_base2(gate * kLog2E);
    const bool silu = activation == GateActivation::silu;
    value = silu ? gate * sigmoid : sigmoid;
    slope = value * (1 - sigmoid) + (silu ? sigmoid : 0);
  }
};

}  // namespace merganser::rowwise
