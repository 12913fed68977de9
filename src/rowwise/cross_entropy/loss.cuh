#pragma once

#include <cmath>

#include "device/activations.cuh"
#include "rowwise/common/online_softmax.cuh"
#include "rowwise/cross_entropy/problem.h"

// The maths of one row's loss and gradient, which all the kernels share. See problem.h.
namespace merganser::rowwise {

// A logit of -inf stays masked.
__device__ inline float capped(float logit, const LossInputs& p) {
  const float z = device::softcapped(logit, p.softcap);
  return logit == -INFINITY ? logit : z;
}

template <typename L>
__device__ Floats<L> capped(const Elements<L>& logits, const LossInputs& p,
                            const ThreadSlice<L>& slice) {
  if (p.softcap == 0) return logits.template as<float>();
  return slice.map([&](int i) { return capped(logits[i], p); });
}

// 1 - tanh^2, from the sigmoid that the cap itself takes, so that it does not cancel.
__device__ inline float cap_slope(float logit, const LossInputs& p) {
  const float tail = sigmoid_base2(-2 * kLog2E * fabsf(logit * fast_reciprocal(p.softcap)));
  return 4 * tail * (1 - tail);
}

// The usual call, which gets a branch-free path.
MERGANSER_HOST_DEVICE inline bool is_plain(const LossInputs& p) {
  return p.softcap == 0 && p.smoothing == 0;
}

// Short irregular rows are bound by their instructions too.
template <typename L>
inline constexpr bool kHasPlainLoss =
    L::kHasPlainPaths || (sizeof(typename L::Element) == 2 && !L::kRegular);

// NaN for a target out of range.
__device__ inline float target_weight(const LossInputs& p, Label label) {
  if (label.index < 0) return NAN;
  return p.weight ? load_float(p.weight, 0, 0, label.index) : 1.0F;
}

// The two terms of the smoothed label: the target's, and every class's per unit of class weight.
__device__ inline float one_hot_weight(const LossInputs& p, Label label) {
  return (1 - p.smoothing) * target_weight(p, label);
}
__device__ inline float uniform_weight(const LossInputs& p) {
  return p.smoothing * fast_reciprocal(static_cast<float>(p.shape.columns));
}

// Calls use(weights), with ones if none are given.
template <typename L, typename Use>
__device__ void with_class_weights(const LossInputs& p, const ThreadSlice<L>& slice, Use&& use) {
  if (p.weight) return with_weights(p.weight, slice, use);
  use(slice.map([](int) { return 1.0F; }));
}

// Elements that the thread does not have must be -inf.
struct LogitStats {
  // It keeps a sum of gaps finite, even if the lowest float is used as a mask.
  static constexpr float kGapScale = 0x1p-32F;

  OnlineSoftmax softmax;
  // For label smoothing: the sums of w and of w (max - z) kGapScale.
  float weights = 0;
  float gaps = 0;

  template <typename L>
  __device__ void add(const Elements<L>& logits, const LossInputs& p, const ThreadSlice<L>& slice) {
    slice.for_each_part([&](const auto& part) {
      const auto z = capped(logits.get(part), p, part);
      const LogitStats before = *this;
      softmax.add(z);
      if (p.smoothing == 0) return;
      gaps = before.gaps_to(softmax.max);
      with_class_weights(p, part, [&](const auto& w) {
        part.for_each([&](int i) {
          // By selection, for z may be -inf.
          const float weight = part.has(i) ? w[i] : 0;
          weights += weight;
          gaps += weight * (weight == 0 ? 0 : gap(softmax.max, z[i]));
        });
      });
    });
  }

  // The sum of w (log_sum_exp - z), times `factor`.
  [[nodiscard]] __device__ float smoothing_loss(float factor) const {
    return factor * weights * logf(softmax.sum) + factor * gaps / kGapScale;
  }

  __device__ LogitStats operator+(const LogitStats& other) const {
    const OnlineSoftmax both = softmax + other.softmax;
    return {both, weights + other.weights, gaps_to(both.max) + other.gaps_to(both.max)};
  }

 private:
  __device__ static float gap(float high, float low) {
    return fmaf(low, -kGapScale, high * kGapScale);
  }
  [[nodiscard]] __device__ float gaps_to(float new_max) const {
    return fmaf(weights, gap(new_max, softmax.max), gaps);
  }
};

// What the gradient needs of a row. Both are zero if it is ignored.
struct RowSummary {
  float log_sum_exp = 0;
  float row_weight = 0;

  __device__ static RowSummary of(const LogitStats& stats, const LossInputs& p, Label label) {
    if (!label.counts) return {};
    return {stats.softmax.max + logf(stats.softmax.sum),
            one_hot_weight(p, label) + uniform_weight(p) * stats.weights};
  }
};

__device__ inline float target_logit(const LossInputs& p, RowIndex at, Label label) {
  return load_float(p.logits, at.outer, at.head, max(label.index, 0));
}

// By one thread. `losses` takes the z-loss too if that is the result.
__device__ inline void store_row_loss(const LogitStats& stats, float target_logit,
                                      const LossInputs& p, Label label, const Rows& losses,
                                      RowIndex at) {
  const auto [log_sum_exp, row_weight] = RowSummary::of(stats, p, label);
  float loss = 0;
  if (label.counts) {
    const float z = p.softcap == 0 ? target_logit : capped(target_logit, p);
    const float one_hot = one_hot_weight(p, label);
    // In this order, a loss near zero keeps its digits.
    loss = one_hot == 0 ? 0 : one_hot * (stats.softmax.max - z + logf(stats.softmax.sum));
    if (p.smoothing != 0) loss += stats.smoothing_loss(uniform_weight(p));
  }
  row_scalar(p.log_sum_exp, at) = log_sum_exp;
  row_scalar(p.row_weight, at) = row_weight;
  row_scalar(losses, at) =
      loss + (p.reduction == Reduction::none ? p.z_loss * log_sum_exp * log_sum_exp : 0);
}

// The gradient of a row's logits, given that of the loss.
class LogitGradient {
 public:
  __device__ LogitGradient(const LossInputs& p, Label label, RowSummary row, float upstream)
      : p_(p), label_(label), shift_(row.log_sum_exp) {
    const float per_weight = __fdividef(upstream, *p.divisors.at<float>(0));
    const float per_row = __fdividef(upstream, *p.divisors.at<float>(1));
    prob_scale_ = per_weight * row.row_weight + per_row * 2 * p.z_loss * row.log_sum_exp;
    if (label.index < 0) prob_scale_ = NAN;
    one_hot_scale_ = per_weight * one_hot_weight(p, label);
    uniform_scale_ = per_weight * uniform_weight(p);
  }

  // Finds the probabilities from the row's own sums, and not from their rounded logarithm.
  __device__ void normalise_by(const OnlineSoftmax& row) {
    shift_ = row.max;
    prob_scale_ *= fast_reciprocal(row.sum);
  }

  template <typename L>
  __device__ void write(const Elements<L>& logits, const Rows& grad_logits,
                        const ThreadSlice<L>& slice) const {
    if (kHasPlainLoss<L> && is_plain(p_) && label_.counts)
      return store<Access::anchor>(unsmoothed(logits, slice), grad_logits, slice);
    slice.for_each_part([&](const auto& part) {
      store<Access::anchor>(at(logits.get(part), part), grad_logits, part);
    });
  }

  [[nodiscard]] __device__ float unsmoothed(float z, bool is_target) const {
    return prob_scale_ * fast_exp2((z - shift_) * kLog2E) - (is_target ? one_hot_scale_ : 0);
  }

 private:
  template <typename T, typename L>
  [[nodiscard]] __device__ Floats<L> unsmoothed(const Fragment<T, L>& z,
                                                const ThreadSlice<L>& slice) const {
    return slice.map([&](int i) { return unsmoothed(z[i], slice.is_column(i, label_.index)); });
  }

  template <typename L>
  [[nodiscard]] __device__ Floats<L> at(const Elements<L>& logits,
                                        const ThreadSlice<L>& slice) const {
    if (!label_.counts) return {};
    const Floats<L> z = capped(logits, p_, slice);
    Floats<L> grad = unsmoothed(z, slice);
    if (p_.smoothing != 0) {
      with_class_weights(p_, slice, [&](const auto& weights) {
        grad = slice.map([&](int i) { return grad[i] - uniform_scale_ * weights[i]; });
      });
    }
    if (p_.softcap != 0)
      grad = slice.map([&](int i) { return grad[i] * cap_slope(logits[i], p_); });
    return grad;
  }

  const LossInputs& p_;
  Label label_;
  float shift_;  // prob_scale_ exp(z - shift_) is the softmax's term of the gradient
  float prob_scale_, one_hot_scale_, uniform_scale_;
};

}  // namespace merganser::rowwise
