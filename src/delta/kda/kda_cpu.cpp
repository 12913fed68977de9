// The recurrence as written, one token at a time. Each (sequence, head) is one task.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "delta/kda/problem.h"

namespace merganser::delta {
namespace {

using cpu::load;
using cpu::store;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

void load_row(std::span<float> row, const View<4>& view, int batch, int token, int head) {
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = load(view, batch, token, head, i);
}

void normalise(std::span<float> row) {
  const float squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0F);
  const float factor = 1 / std::sqrt(squares + kL2NormEpsilon);
  for (float& x : row) x *= factor;
}

void gate_to_log_decay(std::span<float> g, const KdaProblem& p, int head) {
  if (p.gate == Gate::log) return;
  const float rate = std::exp(load(p.a_log, head));
  for (std::size_t i = 0; i < g.size(); ++i) {
    const float x = g[i] + (p.dt_bias ? load(p.dt_bias, head, i) : 0);
    g[i] = p.gate == Gate::softplus ? -rate * softplus(x) : p.lower_bound * sigmoid(rate * x);
  }
}

void run_head(const KdaProblem& p, int sequence, int head) {
  const std::size_t key_size = p.key_size;
  const std::size_t value_size = p.value_size;
  std::vector<float> state(key_size * value_size);  // [K, V]
  std::vector<float> q(key_size), k(key_size), g(key_size), u(value_size), out(value_size);

  if (p.initial_state) {
    for (std::size_t i = 0; i < state.size(); ++i) {
      state[i] = load(p.initial_state, sequence, head, i % value_size, i / value_size);
    }
  }

  const auto [batch, begin, length] = p.range(sequence);
  for (int token = begin; token < begin + length; ++token) {
    load_row(q, p.q, batch, token, p.key_head(head));
    load_row(k, p.k, batch, token, p.key_head(head));
    load_row(u, p.v, batch, token, head);
    load_row(g, p.g, batch, token, head);
    gate_to_log_decay(g, p, head);
    if (p.l2norm) {
      normalise(q);
      normalise(k);
    }
    const float raw_beta = load(p.beta, batch, token, head);
    const float beta = p.beta_sigmoid ? sigmoid(raw_beta) : raw_beta;

    // S <- diag(exp g) S, and u = v - S^T k.
    for (std::size_t i = 0; i < key_size; ++i) {
      // Near 1, float32 would round exp(g) the same way at every token, and the error would add up.
      const bool slow = g[i] > -0.5F;
      const float keep = slow ? 1 : 0;
      const float change = slow ? std::expm1(g[i]) : std::exp(g[i]);
      float* row = &state[i * value_size];
      for (std::size_t j = 0; j < value_size; ++j) {
        row[j] = keep * row[j] + change * row[j];
        u[j] -= k[i] * row[j];
      }
    }

    // S <- S + beta k u^T, and out = scale S^T q.
    std::ranges::fill(out, 0.0F);
    for (std::size_t i = 0; i < key_size; ++i) {
      float* row = &state[i * value_size];
      for (std::size_t j = 0; j < value_size; ++j) {
        row[j] += beta * k[i] * u[j];
        out[j] += q[i] * row[j];
      }
    }
    for (std::size_t j = 0; j < value_size; ++j) {
      store(p.scale * out[j], p.out, batch, token, head, j);
    }
  }

  for (std::size_t i = 0; i < state.size(); ++i) {
    store(state[i], p.final_state, sequence, head, i % value_size, i / value_size);
  }
}

void zero_output_rows(const KdaProblem& p, int begin, int end) {
  for (int token = begin; token < end; ++token) {
    for (int head = 0; head < p.heads; ++head) {
      for (int j = 0; j < p.value_size; ++j) store(0.0F, p.out, 0, token, head, j);
    }
  }
}

}  // namespace

void kda_cpu(const KdaProblem& problem, const Context& /*context*/) {
  if (problem.packed) {
    zero_output_rows(problem, 0, problem.boundary(0));
    zero_output_rows(problem, problem.boundary(problem.sequences), problem.tokens);
  }
  const double cost = 1.0 * problem.batches * problem.tokens * problem.heads * problem.key_size *
                      problem.value_size;
  parallel_for(std::int64_t{problem.sequences} * problem.heads, cost, [&](std::int64_t task) {
    run_head(problem, static_cast<int>(task / problem.heads),
             static_cast<int>(task % problem.heads));
  });
}

}  // namespace merganser::delta
