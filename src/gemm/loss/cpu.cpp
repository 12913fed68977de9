#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/loss/problem.h"

namespace merganser::matmul::loss {
namespace {

// Tokens whose logits are held in float32 at once.
constexpr int kBlockTokens = 256;

double class_weight(const Labels& labels, int index) {
  if (index < 0) return std::numeric_limits<double>::quiet_NaN();
  return labels.class_weight ? cpu::load(labels.class_weight, 0, 0, 0, index) : 1;
}

// Caps the logits, in place.
RowTerms<double> terms_of(std::vector<double>& z, const Chunk& chunk, int target) {
  const Labels& labels = chunk.labels;
  PartialRowSums sums;
  for (int c = 0; c < labels.classes; ++c) {
    z[c] = capped(z[c], labels);
    sums.add(z[c], labels.smoothing == 0 ? 0 : class_weight(labels, c), c == target);
  }
  return {labels, *chunk.totals, class_weight(labels, target), sums.of_whole_row()};
}

void multiply_in_float64(std::vector<double>& z, const Product& logits, int token) {
  for (int c = 0; c < logits.n; ++c) {
    z[c] = 0;
    for (int k = 0; k < logits.k; ++k)
      z[c] += double{cpu::load(logits.a, 0, 0, token, k)} * cpu::load(logits.b, 0, 0, c, k);
  }
}

void score_token(const float* sums, const Product& logits, const Chunk& chunk, int token) {
  const Labels& labels = chunk.labels;
  std::vector<float> gradient(chunk.gradient ? padded_classes(labels.classes) : 0);
  double loss = 0;
  double scale = 0;
  if (const Label label(labels, token); label.counts) {
    std::vector<double> z(sums, sums + labels.classes);
    RowTerms<double> terms = terms_of(z, chunk, label.index);
    if (std::abs(terms.origin + terms.log_sum_exp) > kLargestFloatLogSumExp) {
      multiply_in_float64(z, logits, token);
      terms = terms_of(z, chunk, label.index);
    }
    loss = terms.loss;
    scale = terms.scale;
    for (int c = 0; chunk.gradient && c < labels.classes; ++c) {
      gradient[c] =
          static_cast<float>(terms.entry(labels, z[c], class_weight(labels, c), c == label.index));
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
      score_token(&z[row * classes], logits, chunk, first + static_cast<int>(row));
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
