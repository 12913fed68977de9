#pragma once

#include <cmath>

#include "attention/common/scoring.h"
#include "device/fragment.cuh"
#include "device/math.cuh"
#include "device/reduce.cuh"

// The online softmax, on the 16 rows of a warp. A *score* is q . k, a *logit* is what is
// exponentiated, and *probs* are the exponentials, before the row's sum divides them. Fragments
// hold logits in some LogitUnit, and -inf for hidden keys. They are scaled to base 2 only as the
// maximum is subtracted, or after, so no logit is too large for its differences to count.
namespace merganser::attention {

// One value for each of a lane's two rows.
struct RowValues {
  float x[2];
};

template <int kFragments>
__device__ __forceinline__ void scale_rows(device::AccFragment (&fragments)[kFragments],
                                           RowValues factors) {
#pragma unroll
  for (auto& fragment : fragments) {
    fragment = device::AccFragment::from(
        [&](int half, int slot) { return fragment(half, slot) * factors.x[half]; });
  }
}

// The largest of zero and a lane's scores in one row, or a product's NaN. Scores that are not
// negative order like integers, of which Hopper compares three at once.
template <int kFragments>
__device__ __forceinline__ float largest_positive(
    const device::AccFragment (&fragments)[kFragments], int half) {
  int largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * kFragments; i += 2) {
    largest = __vimax3_s32(largest, __float_as_int(fragments[i / 4](half, i % 4)),
                           __float_as_int(fragments[i / 4](half, i % 4 + 1)));
  }
  return __int_as_float(largest);
}

// A row's softmax over some keys, without its sink. As one log-sum-exp, a large maximum would
// swallow the sum.
struct SoftmaxStats {
  float maximum;  // a logit in some LogitUnit
  float sum;      // of the probs relative to it; 0 if the row saw no key
};

// Every call on one softmax takes the same LogitUnit.
class OnlineSoftmax {
 public:
  struct Result {
    RowValues factors;  // that normalise the accumulator; 0 with no key
    RowValues lse;      // in natural units; -inf with no key and no sink
    // lse = peak + log(total), for those who cannot afford its rounding. The peak is -inf, and the
    // total 0, where lse is -inf.
    RowValues peak, total;
  };

  // Turns the next block of logits into probs, in place. Returns the factors by which to rescale
  // the accumulator before their PV product is added.
  template <int kFragments>
  __device__ __forceinline__ RowValues update(device::AccFragment (&fragments)[kFragments],
                                              LogitUnit unit) {
    const RowValues factors = raise_maxima(fragments, unit);
    subtract_maxima(fragments);
    exponentiate(fragments, unit, true);
    return factors;
  }

  // The three parts of `update`, for a kernel that leaves some out or has work to put between them.
  template <int kFragments>
  __device__ __forceinline__ RowValues
  raise_maxima(const device::AccFragment (&fragments)[kFragments], LogitUnit unit) {
    RowValues factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier = maximum_.x[half];
      maximum_.x[half] = fmaxf(earlier, device::quad_max(lane_maximum(fragments, half)));
      factors.x[half] = device::fast_exp2((earlier - base(maximum_.x[half])) * unit.base2);
      sum_.x[half] *= factors.x[half];
    }
    return factors;
  }

  template <int kFragments>
  __device__ __forceinline__ void subtract_maxima(
      device::AccFragment (&fragments)[kFragments]) const {
#pragma unroll
    for (auto& fragment : fragments) {
      fragment = device::AccFragment::from(
          [&](int half, int slot) { return fragment(half, slot) - base(maximum_.x[half]); });
    }
  }

  // Unless the maxima are `subtracted` already, one FMA both scales and subtracts. That needs
  // can_fuse or !needs_rescale, and a tile in which no row has a sole key: only subtract_maxima
  // makes the largest prob exactly 1.
  template <int kFragments>
  __device__ __forceinline__ void exponentiate(device::AccFragment (&fragments)[kFragments],
                                               LogitUnit unit, bool subtracted) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      exponentiate_row(fragments, half, unit, subtracted ? 0 : fused_offset(half, unit));
  }

  // The same with fused_offsets, or zeros. A loop that has them before its branch to raise_maxima
  // starts the exponentials sooner, and ptxas then puts some before the wait for PV.
  template <int kFragments>
  __device__ __forceinline__ void exponentiate(device::AccFragment (&fragments)[kFragments],
                                               LogitUnit unit, RowValues offsets) {
#pragma unroll
    for (int half = 0; half < 2; ++half) exponentiate_row(fragments, half, unit, offsets.x[half]);
  }

  [[nodiscard]] __device__ RowValues fused_offsets(LogitUnit unit) const {
    return {{fused_offset(0, unit), fused_offset(1, unit)}};
  }

  // Whether this lane's maxima are small enough to be rounded to base 2.
  [[nodiscard]] __device__ __forceinline__ bool can_fuse(LogitUnit unit) const {
    return fmaxf(fabsf(fused_offset(0, unit)), fabsf(fused_offset(1, unit))) <= kMaxFusedOffset;
  }

  // Conditional rescaling: whether any lane is `forced`, or has a score far above its row's maximum
  // or above kMaxFusedOffset. If none, exponentiate alone will do: probs are then at most 2^8, and
  // the accumulator keeps its scale.
  template <int kFragments>
  __device__ __forceinline__ bool needs_rescale(const device::AccFragment (&fragments)[kFragments],
                                                LogitUnit unit, bool forced) const {
    constexpr float kHeadroom = 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float limit = fminf(fused_offset(half, unit), kMaxFusedOffset);
      forced |= !(fmaf(largest_positive(fragments, half), unit.base2, -limit) <= kHeadroom);
    }
    return __any_sync(device::kAllLanes, forced);
  }

  // Whether any of the warp's logits is more than `slack` above its row's maximum, both in the
  // logits' unit. Until one is, a kernel may leave out raise_maxima.
  template <int kFragments>
  __device__ __forceinline__ bool exceeds_maxima(const device::AccFragment (&fragments)[kFragments],
                                                 float slack) const {
    bool exceeds = false;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      exceeds |= lane_maximum(fragments, half) - maximum_.x[half] > slack;
    return __any_sync(device::kAllLanes, exceeds) != 0;
  }

  // A sink is one more logit of its row, in natural units, whose value is zero. -inf is no sink.
  [[nodiscard]] __device__ __forceinline__ Result finish(LogitUnit unit, RowValues sinks) const {
    Result result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_keys = __fmul_rn(maximum_.x[half], unit.natural);
      const float sink = sinks.x[half];
      // The weight of the lower of the two, where that of the higher is 1.
      const float lower =
          sink == -INFINITY ? 0 : device::fast_exp2(-fabsf(of_keys - sink) * device::kLog2E);
      const bool sink_leads = sink > of_keys;
      const float key_weight = sink_leads ? lower : 1;
      const float total = device::quad_sum(sum_.x[half]) * key_weight + (sink_leads ? 1 : lower);
      result.factors.x[half] = total == 0 ? 0 : key_weight * device::fast_reciprocal(total);
      result.peak.x[half] = sink_leads ? sink : of_keys;
      result.total.x[half] = total;
      result.lse.x[half] = result.peak.x[half] + __logf(total);
    }
    return result;
  }

  [[nodiscard]] __device__ __forceinline__ Result finish(LogitUnit unit,
                                                         float sink = -INFINITY) const {
    return finish(unit, {{sink, sink}});
  }

  // What subtract_maxima subtracts.
  [[nodiscard]] __device__ float row_max(int half) const { return base(maximum_.x[half]); }

 private:
  // Up to here, rounding an offset changes a prob by less than 2^-15.
  static constexpr float kMaxFusedOffset = 1024;

  // A row that has seen no key must not compute -inf minus -inf.
  __device__ static float base(float maximum) { return maximum == -INFINITY ? 0 : maximum; }

  [[nodiscard]] __device__ float fused_offset(int half, LogitUnit unit) const {
    return __fmul_rn(maximum_.x[half], unit.base2);
  }

  template <int kFragments>
  __device__ __forceinline__ void exponentiate_row(device::AccFragment (&fragments)[kFragments],
                                                   int half, LogitUnit unit, float offset) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      float& element = fragments[i / 4](half, i % 4);
      element = device::fast_exp2(fmaf(element, unit.base2, -offset));
      sum_.x[half] += element;
    }
  }

  template <int kFragments>
  __device__ __forceinline__ static float lane_maximum(
      const device::AccFragment (&fragments)[kFragments], int half) {
    float largest = fragments[0](half, 0);
#pragma unroll
    for (int i = 1; i < 4 * kFragments; ++i)
      largest = fmaxf(largest, fragments[i / 4](half, i % 4));
    return largest;
  }

  RowValues maximum_{{-INFINITY, -INFINITY}};  // in the logits' unit; the same in a quad
  RowValues sum_{{0, 0}};                      // over this lane's columns only
};

// The backward pass rebuilds each probability from `lse`, here in base 2 and +inf for a row that
// has no key. The gradient of a logit in natural units is then p (grad_p - delta).

// For tiles that need no mask; `scale` includes log2(e).
__device__ inline float probability_of_score(float score, float scale, float lse) {
  return device::fast_exp2(fmaf(score, scale, -lse));
}

// For tiles that went through to_logits. What is 1 within the rounding of lse is exactly 1.
__device__ inline float probability_of_logit(float logit, LogitUnit unit, float lse) {
  const float difference = fmaf(logit, unit.base2, -lse);
  return difference > -fmaf(fabsf(lse), 0x1p-21F, 0x1p-14F) ? 1 : device::fast_exp2(difference);
}

// Its gradient. For a row's sole key, grad_p - delta is nothing but rounding error, which large
// keys would magnify, unless lse has a gradient of its own. A masked element's grad_p may be NaN.
__device__ inline float logit_gradient(float p, float grad_p, float delta, bool has_grad_lse) {
  return p == 0 || (p == 1 && !has_grad_lse) ? 0 : p * (grad_p - delta);
}

}  // namespace merganser::attention
