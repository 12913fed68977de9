#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "rowwise/attention_residual/problem.h"
#include "rowwise/common/cpu_rows.h"

namespace merganser::rowwise::residual {
namespace {

RowShape shape_of(const Inputs& p) { return {.rows = p.tokens, .heads = 1, .columns = p.columns}; }

// One token's sources, and the share of each.
struct Mixture {
  std::vector<Row> sources;
  Row weight, inverse_rms, logits, shares;

  Mixture(const Inputs& p, int token)
      : sources(p.count, Row(p.columns)),
        weight(p.columns),
        inverse_rms(p.count),
        logits(p.count),
        shares(p.count) {
    for (int i = 0; i < p.columns; ++i) weight[i] = cpu::load(p.weight, i);
    for (int s = 0; s < p.count; ++s) {
      for (int i = 0; i < p.columns; ++i) sources[s][i] = cpu::load(p.sources, token, s, i);
      inverse_rms[s] = 1 / std::sqrt(dot(sources[s], sources[s]) / p.columns + p.eps);
      logits[s] = dot(sources[s], weight) * inverse_rms[s];
    }
    const double top = std::ranges::max(logits);
    std::ranges::transform(logits, shares.begin(), [&](double x) { return std::exp(x - top); });
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    for (double& share : shares) share /= total;
  }
};

}  // namespace

void forward_on_cpu(const Problem& p, const Context& /*context*/) {
  for_each_batch(shape_of(p), [&](std::int64_t /*batch*/, int first, int end) {
    for (int token = first; token < end; ++token) {
      const Mixture mixture(p, token);
      for (int i = 0; i < p.columns; ++i) {
        double x = 0;
        for (int s = 0; s < p.count; ++s) x += mixture.shares[s] * mixture.sources[s][i];
        cpu::store(static_cast<float>(x), p.x, token, i);
      }
    }
  });
}

void backward_on_cpu(const BackwardProblem& p, const Context& /*context*/) {
  std::vector<Row> grad_weight(kCpuBatches, Row(p.columns));
  for_each_batch(shape_of(p), [&](std::int64_t batch, int first, int end) {
    Row upstream(p.columns), of_shares(p.count);
    for (int token = first; token < end; ++token) {
      const Mixture m(p, token);
      for (int i = 0; i < p.columns; ++i) upstream[i] = cpu::load(p.grad_x, token, i);
      for (int s = 0; s < p.count; ++s) of_shares[s] = dot(upstream, m.sources[s]);
      const double mean = dot(of_shares, m.shares);
      for (int s = 0; s < p.count; ++s) {
        const double of_product = m.shares[s] * (of_shares[s] - mean) * m.inverse_rms[s];
        const double of_source = -of_product * m.logits[s] * m.inverse_rms[s] / p.columns;
        for (int i = 0; i < p.columns; ++i) {
          const double gradient =
              m.shares[s] * upstream[i] + of_product * m.weight[i] + of_source * m.sources[s][i];
          cpu::store(static_cast<float>(gradient), p.grad_sources, token, s, i);
          grad_weight[batch][i] += of_product * m.sources[s][i];
        }
      }
    }
  });
  for (int i = 0; i < p.columns; ++i) {
    double sum = 0;
    for (const Row& partial : grad_weight) sum += partial[i];
    cpu::store(static_cast<float>(sum), p.grad_weight, i);
  }
}

}  // namespace merganser::rowwise::residual
