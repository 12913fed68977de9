#include <cmath>
#include <numeric>

#include "rowwise/common/cpu_rows.h"
#include "rowwise/softmax/problem.h"

namespace merganser::rowwise {

void run_on_cpu(const SoftmaxProblem& p) {
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    Row x(p.shape.columns);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      load_row(x, p.x, at);
      const double largest = std::ranges::max(x);
      for (double& element : x) element = std::exp(element - largest);
      const double sum = std::accumulate(x.begin(), x.end(), 0.0);
      for (double& element : x) element /= sum;
      store_row(x, p.out, at);
    }
  });
}

void run_on_cpu(const SoftmaxBackwardProblem& p) {
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    Row out(p.shape.columns), grad(p.shape.columns);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      load_row(out, p.out, at);
      load_row(grad, p.grad_out, at);
      const double dot = std::inner_product(out.begin(), out.end(), grad.begin(), 0.0);
      for (std::size_t i = 0; i < out.size(); ++i) grad[i] = out[i] * (grad[i] - dot);
      store_row(grad, p.grad_x, at);
    }
  });
}

}  // namespace merganser::rowwise
