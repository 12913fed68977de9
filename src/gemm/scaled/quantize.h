#pragma once

#include "gemm/common/product.h"
#include "merganser/fp8.h"

namespace merganser::fp8 {

using matmul::kScaleBlock;

struct QuantizeProblem {
  // With one scale for the tensor, a GPU's blocks each leave a maximum in the workspace.
  static constexpr int kMaxPartials = 1024;

  Granularity granularity;
  // Counted in groups of 128 columns, the whole is at most Product::kMaxExtent.
  int batches;
  int rows;
  int columns;
  View<3> x;
  View<3> values;
  View<3> scales;
};

void run_on_cpu(const QuantizeProblem& problem, const Context& context);
void run_on_gpu(const QuantizeProblem& problem, const Context& context);

}  // namespace merganser::fp8
