#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/loss/steps.h"
#include "gemm/loss/views.h"

namespace merganser::matmul::loss {
namespace {

// Tokens whose logits are held in float32 at once.
constexpr int kBlockTokens = 256;

double class_weight(const Labels& labels, int index) {
  if (index < 0) return std::numeric_limits<double>::quiet_NaN();
  return labels.class_weight ? cpu::load(labels.class_weight, 0, 0, 0, index) : 1;
}

RowSums<double> sums_of(const std::vector<double>& z, const Labels& labels, int target) {
  RowSums<double> sums{.target = z[std::max(target, 0)], .others = 0, .weighted = 0};
  double largest = -DBL_MAX;
  for (int c = 0; c < labels.classes; ++c) {
    if (c != target) largest = std::max(largest, z[c]);
    if (labels.smoothing != 0) sums.weighted += class_weight(labels, c) * z[c];
  }
  double sum = 0;
  for (int c = 0; c < labels.classes; ++c) sum += c == target ? 0 : std::exp(z[c] - largest);
  sums.others = largest + std::log(sum);
  return sums;
}

void score_token(const float* logits, const Chunk& chunk, int token) {
  const Labels& labels = chunk.labels;
  const double inverse_softcap = labels.softcap == 0 ? 0 : 1.0 / labels.softcap;
  std::vector<float> gradient(chunk.gradient ? padded_classes(labels.classes) : 0);
  double loss = 0;
  double scale = 0;
  if (const Label label(labels, token); label.counts) {
    std::vector<double> z(logits, logits + labels.classes);
    if (labels.softcap != 0) {
      for (double& element : z) element = labels.softcap * std::tanh(element * inverse_softcap);
    }
    const RowTerms<double> terms(labels, *chunk.totals, class_weight(labels, label.index),
                                 sums_of(z, labels, label.index));
    loss = terms.loss;
    scale = terms.scale;
    for (int c = 0; chunk.gradient && c < labels.classes; ++c) {
      const double elsewhere =
          softcap_slope(z[c], inverse_softcap) * (terms.pull * std::exp(z[c] - terms.log_sum_exp) -
                                                  terms.smooth * class_weight(labels, c));
      gradient[c] = static_cast<float>((c == label.index ? terms.at_target : elsewhere) / scale);
    }
  }
  if (chunk.losses) cpu::store(static_cast<float>(loss), chunk.losses, token);
  if (chunk.row_scale) cpu::store(static_cast<float>(scale), chunk.row_scale, token);
  for (std::size_t c = 0; c < gradient.size(); ++c)
    cpu::store(gradient[c], chunk.gradient, 0, 0, token, c);
}

}  // namespace

template <>
void score<Tier::cpu>(const Product& logits, const Chunk& chunk, const Context& context) {
  const std::int64_t classes = logits.n;
  std::vector<float> z(std::min(logits.m, kBlockTokens) * classes);
  for (int first = 0; first < logits.m; first += kBlockTokens) {
    Product block = logits;
    block.m = std::min(kBlockTokens, logits.m - first);
    block.a = from_row(logits.a, first);
    multiply<Tier::cpu>(block, {.out = matrix_at(z.data(), DType::float32, classes, 1)}, context);
    parallel_for(block.m, 40.0 * block.m * block.n, [&](std::int64_t row) {
      score_token(&z[row * classes], chunk, first + static_cast<int>(row));
    });
  }
}

void find_totals(const Labels& labels, Totals* totals, OnCpu /*cpu*/) {
  double target_weights = 0, count = 0, class_weights = 0, class_magnitudes = 0;
  for (int token = 0; token < labels.tokens; ++token) {
    if (const Label label(labels, token); label.counts) {
      target_weights += class_weight(labels, label.index);
      ++count;
    }
  }
  for (int c = 0; c < labels.classes; ++c) {
    class_weights += class_weight(labels, c);
    class_magnitudes += std::abs(class_weight(labels, c));
  }
  *totals = Totals::of(labels, target_weights, count, class_weights, class_magnitudes);
}

void sum_losses(const float* losses, int tokens, const Totals* totals, float* loss, OnCpu /*cpu*/) {
  *loss = reduced_loss(std::accumulate(losses, losses + tokens, 0.0), *totals);
}

void find_factors(const Factors& f, OnCpu /*cpu*/) {
  float largest = FLT_MIN;
  for (int token = 0; token < f.tokens; ++token) {
    f.of_rows[token] = f.factor(token);
    largest = std::fmax(largest, std::abs(f.of_rows[token]));
  }
  if (f.largest == nullptr) return;
  *f.largest = largest;
  for (int token = 0; token < f.tokens; ++token) f.relative[token] = f.of_rows[token] / largest;
}

void scale_rows(const RowScaling& s, OnCpu /*cpu*/) {
  parallel_for(s.rows, 4.0 * s.rows * s.columns, [&](std::int64_t row) {
    const float factor = cpu::load(s.factors, row);
    for (int column = 0; column < s.columns; ++column) {
      const float value = absorbing_product(cpu::load(s.from, 0, 0, row, column), factor);
      cpu::store(value, s.to, 0, 0, row, column);
    }
  });
}

}  // namespace merganser::matmul::loss
