#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "rowwise/common/cpu_rows.h"
#include "rowwise/hyper_connection/problem.h"

namespace merganser::rowwise::hyper {
namespace {

using Matrix = std::array<double, kMixes>;
using Streams = std::array<Row, kStreams>;

using rowwise::dot;

template <int kRank>
Row load(const View<kRank>& view, int columns, auto... row) {
  Row elements(columns);
  for (int i = 0; i < columns; ++i) elements[i] = cpu::load(view, row..., i);
  return elements;
}

Streams load_streams(const View<3>& view, int columns, int index) {
  Streams streams;
  for (int j = 0; j < kStreams; ++j) streams[j] = load(view, columns, index, j);
  return streams;
}

std::vector<Streams> load_weight(const ReadInputs& p) {
  std::vector<Streams> rows(kLogits);
  for (int n = 0; n < kLogits; ++n) rows[n] = load_streams(p.weight, p.columns, n);
  return rows;
}

double dot(const Streams& a, const Streams& b) {
  double sum = 0;
  for (int j = 0; j < kStreams; ++j) sum += dot(a[j], b[j]);
  return sum;
}

// Calls body(batch, token).
void for_each_token(int tokens, int columns, const auto& body) {
  for_each_batch({.rows = tokens, .heads = 1, .columns = kStreams * columns},
                 [&](std::int64_t batch, int first, int end) {
                   for (int token = first; token < end; ++token) body(batch, std::int64_t{token});
                 });
}

// The sum of the row, or of the column, that entry i lies in.
double line_sum(const Matrix& matrix, int i, bool of_column) {
  double sum = 0;
  for (int other = 0; other < kStreams; ++other)
    sum += matrix[of_column ? other * kStreams + i % kStreams : i / kStreams * kStreams + other];
  return sum;
}

Matrix matrix_of(const auto& entry) {
  Matrix matrix{};
  for (int i = 0; i < kMixes; ++i) matrix[i] = entry(i);
  return matrix;
}

// From a token's statistics to its coefficients.
class Gates {
 public:
  Gates(const ReadInputs& p, const float* statistics) : eps_(p.eps) {
    for (int n = 0; n < kLogits; ++n)
      logits_[n] = double{statistics[n]} * cpu::load(p.scale, scale_of(n)) + cpu::load(p.bias, n);
    const Matrix powers = matrix_of([&](int i) {
      const double* row = &logits_[kFirstMix + i / kStreams * kStreams];
      return std::exp(logits_[kFirstMix + i] - *std::max_element(row, row + kStreams));
    });
    softmax_ = matrix_of([&](int i) { return powers[i] / line_sum(powers, i, false); });
    steps_.push_back(matrix_of([&](int i) { return softmax_[i] + eps_; }));
    // Columns are normalised first and last.
    for (int step = 0; step < 2 * p.iterations - 1; ++step)
      steps_.push_back(matrix_of([&](int i) { return steps_[step][i] / divisor(step, i); }));
  }

  [[nodiscard]] double pre(int j) const { return cpu::sigmoid(logits_[j]) + eps_; }
  [[nodiscard]] double post(int j) const { return 2 * cpu::sigmoid(logits_[kFirstPost + j]); }
  [[nodiscard]] const Matrix& mix() const { return steps_.back(); }

  // From the gradients of pre, post and mix to those of their logits.
  void pull_back(std::array<double, kLogits>& gradients) const {
    for (int n = 0; n < kFirstMix; ++n)
      gradients[n] *=
          cpu::sigmoid(logits_[n]) * cpu::sigmoid(-logits_[n]) * (n < kFirstPost ? 1 : 2);
    Matrix of_mix = matrix_of([&](int i) { return gradients[kFirstMix + i]; });
    const auto centred = [&](const Matrix& result, bool of_column) {
      const Matrix products = matrix_of([&](int i) { return of_mix[i] * result[i]; });
      return matrix_of([&](int i) { return of_mix[i] - line_sum(products, i, of_column); });
    };
    for (int step = static_cast<int>(steps_.size()) - 2; step >= 0; --step) {
      const Matrix numerators = centred(steps_[step + 1], step % 2 == 0);
      of_mix = matrix_of([&](int i) { return numerators[i] / divisor(step, i); });
    }
    of_mix = centred(softmax_, false);
    for (int i = 0; i < kMixes; ++i) gradients[kFirstMix + i] = of_mix[i] * softmax_[i];
  }

 private:
  [[nodiscard]] double divisor(int step, int i) const {
    return line_sum(steps_[step], i, step % 2 == 0) + eps_;
  }

  double eps_;
  std::array<double, kLogits> logits_{};
  Matrix softmax_{};
  std::vector<Matrix> steps_;
};

}  // namespace

void read_on_cpu(const ReadProblem& p, const Context& /*context*/) {
  const std::vector<Streams> weight = load_weight(p);
  for_each_token(p.tokens, p.columns, [&](std::int64_t /*batch*/, std::int64_t token) {
    const Streams streams = load_streams(p.streams, p.columns, token);
    const double inverse_rms =
        1 / std::sqrt(dot(streams, streams) / (kStreams * p.columns) + p.norm_eps);
    float* statistics = p.statistics + token * kSums;
    for (int n = 0; n < kLogits; ++n)
      statistics[n] = static_cast<float>(dot(streams, weight[n]) * inverse_rms);
    statistics[kLogits] = static_cast<float>(inverse_rms);

    const Gates gates(p, statistics);
    Row x(p.columns);
    for (int j = 0; j < kStreams; ++j) {
      p.post[token * kStreams + j] = static_cast<float>(gates.post(j));
      const double pre = gates.pre(j);
      for (int i = 0; i < p.columns; ++i) x[i] += pre * streams[j][i];
    }
    for (int i = 0; i < kMixes; ++i) p.mix[token * kMixes + i] = static_cast<float>(gates.mix()[i]);
    for (int i = 0; i < p.columns; ++i) cpu::store(static_cast<float>(x[i]), p.x, token, i);
  });
}

void read_backward_on_cpu(const ReadBackwardProblem& p, const Context& /*context*/) {
  const std::vector<Streams> weight = load_weight(p);
  // Of each batch: the weight's gradient, the bias's and the scale's, one after the other.
  const std::size_t width = std::size_t{kStreams} * p.columns;
  const std::size_t first_bias = kLogits * width;
  const std::size_t first_scale = first_bias + kLogits;
  std::vector<Row> sums(kCpuBatches, Row(first_scale + kScales));

  for_each_token(p.tokens, p.columns, [&](std::int64_t batch, std::int64_t token) {
    const Streams streams = load_streams(p.streams, p.columns, token);
    const Row upstream = load(p.grad_x, p.columns, token);
    const float* statistics = p.statistics + token * kSums;
    const double inverse_rms = statistics[kLogits];
    const Gates gates(p, statistics);

    std::array<double, kLogits> gradients{};
    for (int j = 0; j < kStreams; ++j) gradients[j] = dot(upstream, streams[j]);
    if (p.grad_post != nullptr)
      std::copy_n(p.grad_post + token * kStreams, kStreams, &gradients[kFirstPost]);
    if (p.grad_mix != nullptr)
      std::copy_n(p.grad_mix + token * kMixes, kMixes, &gradients[kFirstMix]);
    gates.pull_back(gradients);

    // From here on they are the gradients of the products with the weight.
    double of_stream = 0;
    for (int n = 0; n < kLogits; ++n) {
      sums[batch][first_bias + n] += gradients[n];
      sums[batch][first_scale + scale_of(n)] += gradients[n] * statistics[n];
      gradients[n] *= cpu::load(p.scale, scale_of(n)) * inverse_rms;
      of_stream -= gradients[n] * statistics[n] * inverse_rms / static_cast<double>(width);
    }
    for (int j = 0; j < kStreams; ++j) {
      const double pre = gates.pre(j);
      for (int i = 0; i < p.columns; ++i) {
        double gradient = pre * upstream[i] + of_stream * streams[j][i];
        for (int n = 0; n < kLogits; ++n) {
          gradient += gradients[n] * weight[n][j][i];
          sums[batch][n * width + j * p.columns + i] += gradients[n] * streams[j][i];
        }
        cpu::store(static_cast<float>(gradient), p.grad_streams, token, j, i);
      }
    }
  });

  const auto total = [&](std::size_t index) {
    double sum = 0;
    for (const Row& partial : sums) sum += partial[index];
    return static_cast<float>(sum);
  };
  for (std::size_t i = 0; i < first_bias; ++i)
    cpu::store(total(i), p.grad_weight, i / width, i % width);
  for (int n = 0; n < kLogits; ++n) cpu::store(total(first_bias + n), p.grad_bias, n);
  for (int n = 0; n < kScales; ++n) cpu::store(total(first_scale + n), p.grad_scale, n);
}

void write_on_cpu(const WriteProblem& p, const Context& /*context*/) {
  for_each_token(p.tokens, p.columns, [&](std::int64_t /*batch*/, std::int64_t token) {
    const Streams streams = load_streams(p.streams, p.columns, token);
    const Row y = load(p.y, p.columns, token);
    const float* mix = p.mix + token * kMixes;
    for (int k = 0; k < kStreams; ++k) {
      for (int i = 0; i < p.columns; ++i) {
        double out = p.post[token * kStreams + k] * y[i];
        for (int j = 0; j < kStreams; ++j) out += mix[j * kStreams + k] * streams[j][i];
        cpu::store(static_cast<float>(out), p.out, token, k, i);
      }
    }
  });
}

void write_backward_on_cpu(const WriteBackwardProblem& p, const Context& /*context*/) {
  for_each_token(p.tokens, p.columns, [&](std::int64_t /*batch*/, std::int64_t token) {
    const Streams upstream = load_streams(p.grad_out, p.columns, token);
    // y and each stream go into every result, by four coefficients of their own.
    const auto pull_back = [&](const Row& input, const float* coefficients, float* of_coefficients,
                               const auto& to, auto... row) {
      for (int k = 0; k < kStreams; ++k)
        of_coefficients[k] = static_cast<float>(dot(input, upstream[k]));
      for (int i = 0; i < p.columns; ++i) {
        double gradient = 0;
        for (int k = 0; k < kStreams; ++k) gradient += coefficients[k] * upstream[k][i];
        cpu::store(static_cast<float>(gradient), to, row..., i);
      }
    };
    pull_back(load(p.y, p.columns, token), p.post + token * kStreams,
              p.grad_post + token * kStreams, p.grad_y, token);
    for (int j = 0; j < kStreams; ++j) {
      const std::int64_t first = token * kMixes + j * kStreams;
      pull_back(load(p.streams, p.columns, token, j), p.mix + first, p.grad_mix + first,
                p.grad_streams, token, j);
    }
  });
}

}  // namespace merganser::rowwise::hyper
