#pragma once

#include <cmath>

#include "gemm/product.h"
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

// What a row of z comes down to. Keeping the target apart saves 1 - p(t) from cancellation.
template <typename Real>
struct RowSums {
  Real target;    // z(t)
  Real others;    // the log-sum-exp of the rest
  Real weighted;  // for smoothing: the sum of w z
};

// The derivative of the softcap, given its result.
template <typename Real>
MERGANSER_HOST_DEVICE Real softcap_slope(Real z, Real inverse_softcap) {
  return 1 - (z * inverse_softcap) * (z * inverse_softcap);
}

// Of a token that counts. Its logit c has the gradient slope(c) (pull p(c) - smooth w(c)), except
// at the target.
template <typename Real>
struct RowTerms {
  Real log_sum_exp;
  Real loss;  // its share of a mean
  Real pull;
  Real smooth;
  Real at_target;
  // With this taken out, the gradients are at most 2^12, which makes the most of float16's range.
  Real scale;

  // `weight` is w(t), or NaN for a target out of range.
  MERGANSER_HOST_DEVICE RowTerms(const Labels& labels, const Totals& totals, Real weight,
                                 const RowSums<Real>& z) {
    const Real lead = z.others - z.target;
    const Real tail = std::log1p(std::exp(-std::fabs(lead)));
    const Real surprise = std::fmax(lead, Real{0}) + tail;  // -log p(t)
    const Real hit = std::exp(-surprise);
    const Real miss = std::exp(std::fmin(lead, Real{0}) - tail);
    log_sum_exp = std::fmax(z.target, z.others) + tail;

    const Real sharp = (1 - Real{labels.smoothing}) * weight / totals.target_weights;
    const Real z_pull = labels.z_loss * log_sum_exp / totals.count;
    smooth = Real{labels.smoothing} / labels.classes / totals.target_weights;
    loss = (sharp == 0 ? 0 : sharp * surprise) +
           smooth * (totals.class_weights * log_sum_exp - z.weighted) + z_pull * log_sum_exp;

    const Real excess = smooth * totals.class_weights + 2 * z_pull;
    pull = sharp + excess;
    at_target = excess * hit - sharp * miss - smooth * weight;
    if (labels.softcap != 0) at_target *= softcap_slope(z.target, 1 / Real{labels.softcap});

    const Real elsewhere = std::fabs(pull) * miss + std::fabs(smooth) * totals.class_magnitudes;
    scale = std::fmax(std::fmax(std::fabs(at_target), elsewhere), Real{0x1p-60}) * Real{0x1p-12};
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
