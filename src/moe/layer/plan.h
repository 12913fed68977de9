#pragma once

#include "gemm/dense/gradient_pass.h"
#include "gemm/grouped/checker.h"
#include "gemm/scaled/quantize.h"
#include "moe/layer/gate_gradient.h"
#include "moe/routing/problem.h"

// The steps of the operators that join grouped products with routing.
namespace merganser::moe_layer {

namespace grouped = matmul::grouped;
using grouped::GroupedDefinition;
using grouped::matrix_of;
using grouped::Multiplication;
using matmul::transposed;

// Rows to float8, with a scale for each 128 columns.
struct Quantization {
  fp8::QuantizeProblem problem;

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      fp8::run_on_cpu(problem, context);
    } else {
      fp8::run_on_gpu(problem, context);
    }
  }
};

struct Summation {
  grouped::GroupSums sums;

  template <Tier kTier>
  void run(const Context& context) const {
    grouped::sum<kTier == Tier::cpu ? Tier::cpu : Tier::sm80>(sums, context);
  }
};

template <typename Problem>
struct Routing {
  Problem problem;

  [[nodiscard]] std::size_t workspace_size() const {
    if constexpr (requires { routing::workspace_size(problem); })
      return routing::workspace_size(problem);
    return 0;
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      routing::run_on_cpu(problem, context);
    } else {
      routing::run_on_gpu(problem, context);
    }
  }
};

using Plan = StepPlan<Multiplication, Summation, Quantization, GateGradient, matmul::GradientPass,
                      Routing<routing::ExpertSortProblem>, Routing<routing::CombineProblem>,
                      Routing<routing::ScatterProblem>>;

}  // namespace merganser::moe_layer
