#include <cmath>
#include <numeric>

#include "rowwise/common/cpu_rows.h"
#include "rowwise/norm/problem.h"

namespace merganser::rowwise {
namespace {

double mean(const Row& row) {
  return std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(row.size());
}

double mean_product(const Row& a, const Row& b) {
  return dot(a, b) / static_cast<double>(a.size());
}

struct Moments {
  double mean;
  double inverse_deviation;
};

Moments centre(Row& x, const NormInputs& p) {
  const double offset = p.centred ? mean(x) : 0;
  for (double& element : x) element -= offset;
  return {.mean = offset, .inverse_deviation = 1 / std::sqrt(mean_product(x, x) + p.eps)};
}

void scale(Row& x, double factor) {
  for (double& element : x) element *= factor;
}

// What follows the normalisation, for one row.
struct Affine {
  Row weight, bias, gate, gate_slope;

  explicit Affine(int columns)
      : weight(columns), bias(columns), gate(columns), gate_slope(columns) {}

  void load(const NormInputs& p, RowIndex at) {
    load_row(weight, p.weight, at, 1);
    for (double& element : weight) element += p.weight_offset;
    load_row(bias, p.bias, at);
    load_row(gate, p.gate, at, 1);
    for (std::size_t i = 0; p.gate && i < gate.size(); ++i) {
      const double sigmoid = cpu::sigmoid(gate[i]);
      const bool silu = p.activation == GateActivation::silu;
      gate_slope[i] = silu ? sigmoid * (1 + gate[i] * (1 - sigmoid)) : sigmoid * (1 - sigmoid);
      gate[i] = silu ? gate[i] * sigmoid : sigmoid;
    }
  }
};

// The gradient of a weight or bias, summed within each batch of rows and then over the batches.
class WeightGradient {
 public:
  WeightGradient(int rows, int columns)
      : rows_(rows), sums_(std::size_t{kCpuBatches} * rows, Row(columns)) {}

  void add(std::int64_t batch, unsigned head, std::size_t column, double value) {
    if (rows_ > 0) sums_[batch * rows_ + head % rows_][column] += value;
  }

  void store(const Rows& gradient) {
    for (std::size_t i = rows_; i < sums_.size(); ++i) {
      std::ranges::transform(sums_[i % rows_], sums_[i], sums_[i % rows_].begin(), std::plus());
    }
    for (unsigned head = 0; head < rows_; ++head)
      store_row(sums_[head], gradient, {.outer = 0, .head = head});
  }

 private:
  unsigned rows_;
  std::vector<Row> sums_;
};

}  // namespace

void run_on_cpu(const NormProblem& p) {
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    Row x(p.shape.columns), residual(p.shape.columns);
    Affine affine(p.shape.columns);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      load_row(x, p.x, at);
      if (p.residual) {
        load_row(residual, p.residual, at);
        std::ranges::transform(x, residual, x.begin(), std::plus());
        // What is normalised is the sum as stored, which is all that the backward pass will see.
        store_row(x, p.residual_out, at);
        load_row(x, p.residual_out, at);
      }
      const Moments moments = centre(x, p);
      scale(x, moments.inverse_deviation);
      store_row({moments.mean}, p.mean, at);
      store_row({moments.inverse_deviation}, p.inverse_deviation, at);
      affine.load(p, at);
      for (std::size_t i = 0; i < x.size(); ++i)
        x[i] = (x[i] * affine.weight[i] + affine.bias[i]) * affine.gate[i];
      store_row(x, p.out, at);
    }
  });
}

void run_on_cpu(const NormBackwardProblem& p) {
  WeightGradient grad_weight(p.weight_rows, p.shape.columns);
  WeightGradient grad_bias(p.bias_rows, p.shape.columns);
  for_each_batch(p.shape, [&](std::int64_t batch, int first, int end) {
    Row x(p.shape.columns), grad(x), grad_gate(x), grad_x(x);
    Affine affine(p.shape.columns);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      load_row(x, p.x, at);
      double factor = centre(x, p).inverse_deviation;
      if (p.inverse_deviation) factor = cpu::load(p.inverse_deviation, at.outer, at.head);
      scale(x, factor);
      affine.load(p, at);
      load_row(grad, p.grad_out, at);
      for (std::size_t i = 0; i < x.size(); ++i) {
        grad_gate[i] = grad[i] * (x[i] * affine.weight[i] + affine.bias[i]) * affine.gate_slope[i];
        grad[i] *= affine.gate[i];
        grad_weight.add(batch, at.head, i, grad[i] * x[i]);
        grad_bias.add(batch, at.head, i, grad[i]);
        grad[i] *= affine.weight[i];
      }
      const double offset = p.centred ? mean(grad) : 0;
      const double along_x = mean_product(grad, x);
      load_row(grad_x, p.grad_residual_out, at);
      for (std::size_t i = 0; i < x.size(); ++i)
        grad_x[i] += factor * (grad[i] - offset - x[i] * along_x);
      store_row(grad_x, p.grad_x, at);
      store_row(grad_x, p.grad_residual, at);
      store_row(grad_gate, p.grad_gate, at);
    }
  });
  grad_weight.store(p.grad_weight);
  grad_bias.store(p.grad_bias);
}

}  // namespace merganser::rowwise
