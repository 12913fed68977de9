#pragma once

#include "gemm/common/gating.h"
#include "merganser/context.h"
#include "rowwise/gate/quantized.h"

namespace merganser::rowwise {

struct GateInputs {
  RowShape shape;
  Rows gate;
  Rows up{};  // without it, the gate itself is the result, which is how other rows are quantised
  Activation activation = Activation::identity;
  matmul::GateClamp clamp{};
};

// It has one of the two results.
struct GateProblem : GateInputs {
  Rows out{};
  Quantized quantized{};
};

struct GateBackwardProblem : GateInputs {
  Rows grad_out, grad_gate, grad_up;
};

void gate_on_cpu(const GateProblem& problem, const Context& context);
void gate_on_gpu(const GateProblem& problem, const Context& context);
void gate_backward_on_cpu(const GateBackwardProblem& problem, const Context& context);
void gate_backward_on_gpu(const GateBackwardProblem& problem, const Context& context);

}  // namespace merganser::rowwise
