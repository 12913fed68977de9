#pragma once

#include <cstddef>

#include "rowwise/gate/problem.h"
#include "rowwise/norm/problem.h"

namespace merganser::rowwise {

// Its `out` is never written. It is the view of x, whose dtype the result is rounded to, so that
// the row group is the plain norm's, and the sums are made in the same order.
struct QuantizedNormProblem : NormProblem {
  Quantized quantized;

  // Other rows are normalised into a buffer, and then quantised.
  [[nodiscard]] bool is_fused() const {
    return shape.columns % kVectorWidth == 0 &&
           shape.columns <= kMaxBlockThreads * kMaxVectors * kVectorWidth;
  }

  [[nodiscard]] std::size_t buffer_bytes() const {
    return std::size_t{1} * shape.rows * shape.columns * size_of(x.dtype);
  }

  [[nodiscard]] NormProblem normalizing_into(void* buffer) const {
    NormProblem norm = static_cast<const NormProblem&>(*this);
    norm.out.data = buffer;
    norm.out.stride[0] = std::int64_t{shape.heads} * shape.columns;
    norm.out.stride[1] = shape.columns;
    norm.out.stride[2] = 1;
    return norm;
  }

  [[nodiscard]] GateProblem quantizing(const NormProblem& norm) const {
    return {{.shape = shape, .gate = norm.out}, {}, quantized};
  }
};

void launch_fused(const QuantizedNormProblem& problem, const RowConfig& config,
                  const Context& context);

}  // namespace merganser::rowwise
