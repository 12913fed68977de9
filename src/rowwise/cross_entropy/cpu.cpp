#include <array>
#include <cmath>
#include <limits>

#include "rowwise/common/cpu_rows.h"
#include "rowwise/cross_entropy/problem.h"

namespace merganser::rowwise {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

void load_logits(Row& z, const LossInputs& p, RowIndex at) {
  load_row(z, p.logits, at);
  if (p.softcap == 0) return;
  for (double& element : z) {
    if (element != -kInfinity) element = p.softcap * std::tanh(element / p.softcap);
  }
}

// The log-sum-exp is largest + log_sum. Apart, they keep their digits at any offset.
struct Normaliser {
  double largest = std::numeric_limits<float>::lowest();
  double log_sum;

  explicit Normaliser(const Row& z) {
    for (const double element : z) largest = std::max(largest, element);
    double sum = 0;
    for (const double element : z) sum += std::exp(element - largest);
    log_sum = std::log(sum);
  }

  // -log(softmax(z))
  [[nodiscard]] double neg_log_prob(double z) const { return largest - z + log_sum; }
};

// Fills `y` with the label weights, and returns the target's class weight.
double load_labels(Row& y, const LossInputs& p, Label label) {
  if (label.index < 0) {
    std::ranges::fill(y, std::numeric_limits<double>::quiet_NaN());
    return y[0];
  }
  load_row(y, p.weight, {}, 1);
  const double class_weight = y[label.index];
  for (double& element : y) element *= double{p.smoothing} / p.shape.columns;
  y[label.index] += (1.0 - p.smoothing) * class_weight;
  return class_weight;
}

struct Totals {
  double loss = 0, z_loss = 0, weight = 0, count = 0;

  Totals operator+(const Totals& o) const {
    return {loss + o.loss, z_loss + o.z_loss, weight + o.weight, count + o.count};
  }
};

}  // namespace

void run_on_cpu(const LossProblem& p) {
  std::array<Totals, kCpuBatches> batches{};
  for_each_batch(p.shape, [&](std::int64_t batch, int first, int end) {
    Row z(p.shape.columns), y(z);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      Totals own;
      double log_sum_exp = 0;
      double row_weight = 0;
      if (const Label label(p, at); label.counts) {
        load_logits(z, p, at);
        own = {.weight = load_labels(y, p, label), .count = 1};
        const Normaliser normaliser(z);
        log_sum_exp = normaliser.largest + normaliser.log_sum;
        for (std::size_t c = 0; c < z.size(); ++c) {
          if (y[c] != 0) own.loss += y[c] * normaliser.neg_log_prob(z[c]);
          row_weight += y[c];
        }
        own.z_loss = p.z_loss * log_sum_exp * log_sum_exp;
      }
      store_row({log_sum_exp}, p.log_sum_exp, at);
      store_row({row_weight}, p.row_weight, at);
      if (p.reduction == Reduction::none) store_row({own.loss + own.z_loss}, p.loss, at);
      batches[batch] = batches[batch] + own;
    }
  });

  Totals all;
  for (const Totals& batch : batches) all = all + batch;
  if (p.reduction != Reduction::mean) all.weight = all.count = 1;
  cpu::store(static_cast<float>(all.weight), p.divisors, 0);
  cpu::store(static_cast<float>(all.count), p.divisors, 1);
  if (p.reduction != Reduction::none)
    store_row({all.loss / all.weight + all.z_loss / all.count}, p.loss, {});
  if (p.writes_gradient) run_on_cpu(LossBackwardProblem{p, {}, p.logits, false});
}

void run_on_cpu(const LossBackwardProblem& p) {
  const double weight = cpu::load(p.divisors, 0);
  const double count = cpu::load(p.divisors, 1);
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    Row z(p.shape.columns), y(z), grad(z);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      const auto row_scalar = [&](const Rows& rows) -> double {
        return cpu::load(rows, at.outer, at.head);
      };
      const double upstream = p.grad_loss ? row_scalar(p.grad_loss) : 1;
      const Label label(p, at);
      std::ranges::fill(grad, 0);
      if (label.counts && p.only_scales) {
        load_row(grad, p.grad_logits, at);
        for (double& element : grad) element *= upstream;
      } else if (label.counts) {
        load_logits(z, p, at);
        load_labels(y, p, label);
        const double log_sum_exp = row_scalar(p.log_sum_exp);
        const double prob_scale =
            row_scalar(p.row_weight) / weight + 2 * p.z_loss * log_sum_exp / count;
        const Normaliser own(z);
        const bool is_own = is_own_log_sum_exp(log_sum_exp, own.largest, own.log_sum);
        load_row(grad, p.logits, at);
        for (std::size_t c = 0; c < z.size(); ++c) {
          const double slope = p.softcap == 0 ? 1 : std::pow(std::cosh(grad[c] / p.softcap), -2);
          const double neg_log_prob = is_own ? own.neg_log_prob(z[c]) : log_sum_exp - z[c];
          grad[c] = upstream * slope * (prob_scale * std::exp(-neg_log_prob) - y[c] / weight);
        }
      }
      store_row(grad, p.grad_logits, at);
    }
  });
}

}  // namespace merganser::rowwise
