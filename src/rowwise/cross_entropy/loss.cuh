#pragma once

#include <cmath>

#include "device/softcap.cuh"
#include "rowwise/cross_entropy/problem.h"
#include "rowwise/exponentials.cuh"

// The maths of one row's loss and gradient, which all the kernels share. See problem.h.
namespace merganser::rowwise {

// A logit of -inf stays hidden.
__device__ inline float capped(float logit, const LossInputs& p) {
  const float z = device::softcapped(logit, p.softcap);
  return logit == -INFINITY ? logit : z;
}

template <typename L>
__device__ Floats<L> capped(const Held<L>& logits, const LossInputs& p, const Share<L>& share) {
  if (p.softcap == 0) return logits.template as<float>();
  return share.map([&](int i) { return capped(logits[i], p); });
}

// 1 - tanh^2, from the sigmoid that the cap itself takes, so that it does not cancel.
__device__ inline float cap_slope(float logit, const LossInputs& p) {
  const float tail = sigmoid_base2(-2 * kLog2E * fabsf(logit * fast_reciprocal(p.softcap)));
  return 4 * tail * (1 - tail);
}

// The usual call, which gets straight code of its own.
MERGANSER_HOST_DEVICE inline bool is_plain(const LossInputs& p) {
  return p.softcap == 0 && p.smoothing == 0;
}

// NaN for a target out of range.
__device__ inline float target_weight(const LossInputs& p, Label label) {
  if (label.index < 0) return NAN;
  return p.weight ? load_float(p.weight, 0, 0, label.index) : 1.0F;
}

// The label weight that the target alone has, and that each class has for each unit of its own.
__device__ inline float sharp_weight(const LossInputs& p, Label label) {
  return (1 - p.smoothing) * target_weight(p, label);
}
__device__ inline float smooth_weight(const LossInputs& p) {
  return p.smoothing * fast_reciprocal(static_cast<float>(p.shape.columns));
}

// Calls use(weights), with ones if none are given.
template <typename L, typename Use>
__device__ void with_class_weights(const LossInputs& p, const Share<L>& share, Use&& use) {
  if (p.weight) return with_weights(p.weight, share, use);
  use(share.map([](int) { return 1.0F; }));
}

// Elements that the thread does not have must be -inf.
struct LogitSums {
  // It keeps a sum of gaps finite, even if the lowest float is used as a mask.
  static constexpr float kGapScale = 0x1p-32F;

  Exponentials exponentials;
  // For label smoothing: the sums of w and of w (largest - z) kGapScale.
  float weights = 0;
  float gaps = 0;

  template <typename L>
  __device__ void add(const Held<L>& logits, const LossInputs& p, const Share<L>& share) {
    share.for_each_part([&](const auto& part) {
      const auto z = capped(logits.of(part), p, part);
      const LogitSums before = *this;
      exponentials.add(z);
      if (p.smoothing == 0) return;
      gaps = before.gaps_to(exponentials.largest);
      with_class_weights(p, part, [&](const auto& w) {
        part.for_each([&](int i) {
          // By selection, for z may be -inf.
          const float weight = part.has(i) ? w[i] : 0;
          weights += weight;
          gaps += weight * (weight == 0 ? 0 : gap(exponentials.largest, z[i]));
        });
      });
    });
  }

  // The sum of w (log_sum_exp - z), times `factor`.
  [[nodiscard]] __device__ float spread(float factor) const {
    return factor * weights * logf(exponentials.sum) + factor * gaps / kGapScale;
  }

  __device__ LogitSums operator+(const LogitSums& other) const {
    const Exponentials both = exponentials + other.exponentials;
    return {both, weights + other.weights, gaps_to(both.largest) + other.gaps_to(both.largest)};
  }

 private:
  __device__ static float gap(float high, float low) {
    return fmaf(low, -kGapScale, high * kGapScale);
  }
  [[nodiscard]] __device__ float gaps_to(float largest) const {
    return fmaf(weights, gap(largest, exponentials.largest), gaps);
  }
};

// What the gradient needs of a row. Both are zero if it is ignored.
struct RowSummary {
  float log_sum_exp = 0;
  float row_weight = 0;

  __device__ static RowSummary of(const LogitSums& sums, const LossInputs& p, Label label) {
    if (!label.counts) return {};
    return {sums.exponentials.largest + logf(sums.exponentials.sum),
            sharp_weight(p, label) + smooth_weight(p) * sums.weights};
  }
};

__device__ inline float target_logit(const LossInputs& p, RowIndex at, Label label) {
  return load_float(p.logits, at.outer, at.head, max(label.index, 0));
}

// By one thread. `losses` takes the z-loss too if that is the result.
__device__ inline void report_row(const LogitSums& sums, float target_logit, const LossInputs& p,
                                  Label label, const Rows& losses, RowIndex at) {
  const auto [log_sum_exp, row_weight] = RowSummary::of(sums, p, label);
  float loss = 0;
  if (label.counts) {
    const float z = p.softcap == 0 ? target_logit : capped(target_logit, p);
    const float sharp = sharp_weight(p, label);
    // In this order, a loss near zero keeps its digits.
    loss = sharp == 0 ? 0 : sharp * (sums.exponentials.largest - z + logf(sums.exponentials.sum));
    loss += sums.spread(smooth_weight(p));
  }
  of_row(p.log_sum_exp, at) = log_sum_exp;
  of_row(p.row_weight, at) = row_weight;
  of_row(losses, at) =
      loss + (p.reduction == Reduction::none ? p.z_loss * log_sum_exp * log_sum_exp : 0);
}

// The gradient of a row's logits, given that of the loss.
class LogitGradient {
 public:
  __device__ LogitGradient(const LossInputs& p, Label label, RowSummary row, float upstream)
      : p_(p), label_(label), origin_(row.log_sum_exp) {
    const float per_weight = __fdividef(upstream, *p.divisors.at<float>(0));
    const float per_row = __fdividef(upstream, *p.divisors.at<float>(1));
    pull_ = per_weight * row.row_weight + per_row * 2 * p.z_loss * row.log_sum_exp;
    if (label.index < 0) pull_ = NAN;
    sharp_ = per_weight * sharp_weight(p, label);
    smooth_ = per_weight * smooth_weight(p);
  }

  // Finds the probabilities from the row's own sums, and not from their rounded logarithm.
  __device__ void normalise_by(const Exponentials& row) {
    origin_ = row.largest;
    pull_ *= fast_reciprocal(row.sum);
  }

  template <typename L>
  __device__ void emit(const Held<L>& logits, const Rows& grad_logits,
                       const Share<L>& share) const {
    if (L::kHasPlainPaths && is_plain(p_) && label_.counts)
      return store<Kind::anchor>(unsmoothed(logits, share), grad_logits, share);
    share.for_each_part([&](const auto& part) {
      store<Kind::anchor>(at(logits.of(part), part), grad_logits, part);
    });
  }

  [[nodiscard]] __device__ float unsmoothed(float z, bool is_target) const {
    return pull_ * fast_exp2((z - origin_) * kLog2E) - (is_target ? sharp_ : 0);
  }

 private:
  template <typename T, typename L>
  [[nodiscard]] __device__ Floats<L> unsmoothed(const Fragment<T, L>& z,
                                                const Share<L>& share) const {
    return share.map([&](int i) { return unsmoothed(z[i], share.is_column(i, label_.index)); });
  }

  template <typename L>
  [[nodiscard]] __device__ Floats<L> at(const Held<L>& logits, const Share<L>& share) const {
    if (!label_.counts) return {};
    const Floats<L> z = capped(logits, p_, share);
    Floats<L> grad = unsmoothed(z, share);
    if (p_.smoothing != 0) {
      with_class_weights(p_, share, [&](const auto& weights) {
        grad = share.map([&](int i) { return grad[i] - smooth_ * weights[i]; });
      });
    }
    if (p_.softcap != 0)
      grad = share.map([&](int i) { return grad[i] * cap_slope(logits[i], p_); });
    return grad;
  }

  const LossInputs& p_;
  Label label_;
  float origin_;  // pull_ exp(z - origin_) is the softmax's share of the gradient
  float pull_, sharp_, smooth_;
};

}  // namespace merganser::rowwise
