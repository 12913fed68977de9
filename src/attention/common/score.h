#pragma once

#include <cmath>

#include "core/host_device.h"

#ifdef __CUDACC__
#include "device/activations.cuh"
#endif

// The score functions, which make a logit of x = scale q . k + bias, and their derivative. Dense,
// paged and backward attention call them on every tier, the CPU included.
namespace merganser::attention {

// Which score a function is given. That of a hidden key may have any distance.
struct ScoreIndex {
  int head;      // of the queries
  int distance;  // from the query's own key to this one
};

// A GPU does not fuse the product with what follows, so that both passes round alike.
namespace score_math {
#ifdef __CUDA_ARCH__
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline float divide(float a, float b) { return a * device::fast_reciprocal(b); }
__device__ inline float tanh(float x) { return device::fast_tanh(x); }
#else
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }
inline float tanh(float x) { return std::tanh(x); }
#endif
}  // namespace score_math

MERGANSER_HOST_DEVICE inline float softcap_slope(float logit, float softcap) {
  const float ratio = score_math::divide(logit, softcap);
  return fmaxf(1 - ratio * ratio, 0);
}

// The policy. A new function is a field here, and a line in the members that it concerns.
struct Score {
  float softcap = 0;  // 0 for none

  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_identity() const { return softcap == 0; }

  // Calls apply(function) for each function(x, index) that is switched on, in order. A kernel thus
  // branches once for all its scores.
  template <typename Apply>
  MERGANSER_HOST_DEVICE void for_each_function(Apply&& apply) const {
    if (softcap > 0) {
      apply([cap = softcap](float x, ScoreIndex /*index*/) {
        return score_math::multiply(score_math::tanh(score_math::divide(x, cap)), cap);
      });
    }
  }

  // The derivative by x, from the logit that x gave, and finite for a hidden key too. kBranchless
  // spares Hopper's kernel a select for each score.
  template <bool kBranchless = false>
  [[nodiscard]] MERGANSER_HOST_DEVICE float slope(float logit) const {
    if (kBranchless) return softcap_slope(logit, softcap > 0 ? softcap : INFINITY);
    return softcap > 0 ? softcap_slope(logit, softcap) : 1;
  }

  // For the CPU. With no function, a double stays as exact as it is.
  template <typename Real>
  [[nodiscard]] Real logit(Real x, ScoreIndex index) const {
    for_each_function([&](auto function) { x = function(static_cast<float>(x), index); });
    return x;
  }
};

}  // namespace merganser::attention
