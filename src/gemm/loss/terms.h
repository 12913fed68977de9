#pragma once

#include <cfloat>
#include <cmath>

#include "gemm/common/product.h"
#include "merganser/rowwise.h"

// The maths of one token's loss and gradient, which all tiers share.
//
// With z the (softcapped) logits, p their softmax, t the target, w the class weights and s the
// smoothing, a row has the label weights y(c) = w(c) (s / V + (1 - s) [c = t]). Its loss is the sum
// of -y(c) log p(c), and z_loss log_sum_exp^2.
namespace merganser::matmul::loss {

// One element for each token. A scalar has a stride of 0.
using PerToken = View<1>;

struct Labels {
  int tokens;
  int classes;
  PerToken target;
  Matrix class_weight;  // a row stride of 0

  std::int64_t ignore_index;
  Reduction reduction;
  float smoothing;
  float softcap;  // 0 for none
  float z_loss;
};

// What a token's target says.
struct Label {
  bool counts;
  int index;  // -1 if it is out of range

  MERGANSER_HOST_DEVICE Label(const Labels& labels, std::int64_t token) {
    const std::int64_t target = load_index(labels.target, token);
    counts = target != labels.ignore_index;
    index = target >= 0 && target < labels.classes ? static_cast<int>(target) : -1;
  }
};

// What follows from the labels alone.
struct Totals {
  // A mean's divisors, of the losses and of the z-losses. Otherwise both are 1.
  float target_weights;
  float count;
  // For smoothing: the sums of w and of |w|.
  float class_weights;
  float class_magnitudes;

  MERGANSER_HOST_DEVICE static Totals of(const Labels& labels, double target_weights, double count,
                                         double class_weights, double class_magnitudes) {
    const bool mean = labels.reduction == Reduction::mean;
    return {mean ? static_cast<float>(target_weights) : 1, mean ? static_cast<float>(count) : 1,
            static_cast<float>(class_weights), static_cast<float>(class_magnitudes)};
  }
};

// Past this size of a row's log-sum-exp, a float32 accumulator is too coarse, and the row is found
// again in float64.
inline constexpr float kLargestFloatLogSumExp = 1024;

// What a row of z comes down to. Keeping the target apart saves 1 - p(t) from cancellation.
template <typename Real>
struct RowSums {
  Real origin;    // the rest are of z less this
  Real target;    // z(t)
  Real others;    // the log-sum-exp of the rest
  Real weighted;  // for smoothing: the sum of w z
};

// Those sums in float64, of any part of a row and about its largest z.
struct PartialRowSums {
  double largest = -DBL_MAX;
  double others = 0;  // of exp(z - largest)
  double target = 0;  // z(t) if it is in this part
  double weights = 0;
  double weighted = 0;  // of w (z - largest)

  MERGANSER_HOST_DEVICE void raise_to(double higher) {
    if (!(higher > largest)) return;
    others *= std::exp(largest - higher);
    weighted += weights * (largest - higher);
    largest = higher;
  }

  // `weight` is w(c) under smoothing, and else 0.
  MERGANSER_HOST_DEVICE void add(double z, double weight, bool is_target) {
    raise_to(z);
    if (is_target) {
      target = z;
    } else {
      others += std::exp(z - largest);
    }
    weights += weight;
    if (weight != 0) weighted += weight * (z - largest);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE RowSums<double> of_whole_row() const {
    return {largest, target - largest, std::log(others), weighted};
  }
};

// A logit of -inf stays hidden.
MERGANSER_HOST_DEVICE inline double capped(double logit, const Labels& labels) {
  if (labels.softcap == 0 || logit < -DBL_MAX) return logit;
  return labels.softcap * std::tanh(logit / labels.softcap);
}

// The derivative of the softcap, given its result. It is 0 for a hidden logit.
template <typename Real>
MERGANSER_HOST_DEVICE Real softcap_slope(Real z, Real inverse_softcap) {
  return std::fmax(1 - (z * inverse_softcap) * (z * inverse_softcap), Real{0});
}

// Of a token that counts. Its logit c has the gradient slope(c) (prob_factor p(c) - smooth_factor
// w(c)), except at the target.
template <typename Real>
struct RowTerms {
  Real origin;
  Real log_sum_exp;  // less the origin
  Real loss;         // its share of a mean
  Real prob_factor;
  Real smooth_factor;
  Real at_target;
  // With this taken out, the gradients are at most 2^12, which makes the most of float16's range.
  Real scale;

  // `weight` is w(t), or NaN for a target out of range.
  MERGANSER_HOST_DEVICE RowTerms(const Labels& labels, const Totals& totals, Real weight,
                                 const RowSums<Real>& z)
      : origin(z.origin) {
    const Real lead = z.others - z.target;
    const Real tail = std::log1p(std::exp(-std::fabs(lead)));
    const Real nll = std::fmax(lead, Real{0}) + tail;  // -log p(t)
    const Real p_target = std::exp(-nll);
    const Real p_others = std::exp(std::fmin(lead, Real{0}) - tail);
    log_sum_exp = std::fmax(z.target, z.others) + tail;

    const Real target_weight = (1 - Real{labels.smoothing}) * weight / totals.target_weights;
    const Real z_factor = labels.z_loss * (origin + log_sum_exp) / totals.count;
    smooth_factor = Real{labels.smoothing} / labels.classes / totals.target_weights;
    loss = (target_weight == 0 ? 0 : target_weight * nll) +
           smooth_factor * (totals.class_weights * log_sum_exp - z.weighted) +
           z_factor * (origin + log_sum_exp);

    const Real excess = smooth_factor * totals.class_weights + 2 * z_factor;
    prob_factor = target_weight + excess;
    at_target = excess * p_target - target_weight * p_others - smooth_factor * weight;
    if (labels.softcap != 0)
      at_target *= softcap_slope(origin + z.target, 1 / Real{labels.softcap});

    const Real elsewhere =
        std::fabs(prob_factor) * p_others + std::fabs(smooth_factor) * totals.class_magnitudes;
    scale = std::fmax(std::fmax(std::fabs(at_target), elsewhere), Real{0x1p-60}) * Real{0x1p-12};
  }

  // The gradient of a logit, over `scale`.
  [[nodiscard]] MERGANSER_HOST_DEVICE Real entry(const Labels& labels, Real z, Real weight,
                                                 bool is_target) const {
    if (is_target) return at_target / scale;
    const Real slope = labels.softcap == 0 ? 1 : softcap_slope(z, 1 / Real{labels.softcap});
    return slope * (prob_factor * std::exp(z - origin - log_sum_exp) - smooth_factor * weight) /
           scale;
  }
};

// A product in which zero stays zero, even beside a NaN. That keeps ignored tokens out.
MERGANSER_HOST_DEVICE inline float absorbing_product(float a, float b) {
  return a == 0 || b == 0 ? 0 : a * b;
}

// A mean of nothing is a NaN, as in PyTorch.
MERGANSER_HOST_DEVICE inline float reduced_loss(double sum, const Totals& totals) {
  return totals.count == 0 ? NAN : static_cast<float>(sum);
}

}  // namespace merganser::matmul::loss
