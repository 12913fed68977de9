#pragma once

#include "gemm/grouped/gradient.h"
#include "gemm/quantized/plan.h"
#include "gemm/quantized/sweep.h"
#include "gemm/scaled/quantize.h"
#include "moe/layer/few_slots.h"
#include "moe/layer/gate_gradient.h"
#include "moe/layer/shared_slots.h"
#include "moe/routing/problem.h"

// The steps of the operators that join grouped products with routing.
namespace merganser::moe_layer {

namespace grouped = matmul::grouped;
namespace quantized = matmul::quantized;
using grouped::GroupedDefinition;
using grouped::matrix_of;
using grouped::Multiplication;
using grouped::Summation;
using matmul::InvariantRows;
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

struct Plan : StepPlan<Multiplication, quantized::Multiplication, quantized::Sweep, Summation,
                       Quantization, GateGradient, SharedSlots, matmul::GradientPass, InvariantRows,
                       Routing<routing::ExpertSortProblem>, Routing<routing::CombineProblem>,
                       Routing<routing::ScatterProblem>, Routing<routing::CombineBackwardProblem>> {
  using StepPlan::StepPlan;

  std::optional<FewSlots> few_slots{};  // On Hopper, it may do the work of all the steps.

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::sm90) {
      if (few_slots && few_slots->pays()) {
        matmul::gemv::run(few_slots->gate_up, context);
        return matmul::gemv::run(few_slots->down, context);
      }
    }
    StepPlan::run<kTier>(context);
  }
};

}  // namespace merganser::moe_layer
