#include <array>
#include <tuple>

#include "gemm/common/checker.h"
#include "gemm/common/options.h"
#include "merganser/gate.h"
#include "rowwise/gate/definition.h"
#include "rowwise/gate/problem.h"

namespace merganser {
namespace rowwise {
namespace {

using Common = GatedActivationCommon;

constexpr std::tuple kCommonFields{
    field(Role::input, "gate", &Common::gate),
    field(Role::input, "up", &Common::up),
    field(Role::option, "activation", &Common::activation),
    field(Role::option, "gate_limit", &Common::gate_limit),
    field(Role::option, "implementation", &Common::implementation),
};

constexpr auto kForwardVariants = std::to_array<Variant<GateProblem>>({
    {"sm80", Tier::sm80, "up to 32 elements to a thread, for any strides", nullptr,
     MERGANSER_IF_SM80(gate_on_gpu)},
    {"cpu", Tier::cpu, "a row at a time", nullptr, gate_on_cpu},
});

GateInputs check_inputs(const Check& check, const RowChecker& checker, const Common& args) {
  const Rows gate = checker.rows("gate", args.gate);
  const Rows up = checker.rows("up", args.up);
  check.dtype("up", args.up, args.gate.dtype);
  const float limit = matmul::check_gate_limit(check, args.gate_limit, args.activation, true, "up");
  return {checker.shape(), gate, up, args.activation, matmul::GateClamp(limit)};
}

struct Gate {
  using Args = GatedActivationArgs;
  using Problem = GateProblem;

  static constexpr std::string_view kName = "gated_activation";
  static constexpr auto kVariants = kForwardVariants;
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{field(Role::output, "out", &Args::out)});

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.gate); }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "gate", args.gate);
    return {check_inputs(check, checker, args), checker.view("out", args.out)};
  }
};

struct QuantizedGate {
  using Args = GatedActivationQuantizedArgs;
  using Problem = GateProblem;

  static constexpr std::string_view kName = "gated_activation_quantized";
  static constexpr auto kVariants = kForwardVariants;
  static constexpr auto kFields = std::tuple_cat(kCommonFields, kQuantizedFields);

  static void outputs(const Args& args, Outputs& out) {
    state_quantized(out.of(args.gate), args, out);
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "gate", args.gate);
    return {check_inputs(check, checker, args), {}, check_quantized(check, checker, "gate", args)};
  }
};

struct GateBackward {
  using Args = GatedActivationBackwardArgs;
  using Problem = GateBackwardProblem;

  static constexpr std::string_view kName = "gated_activation_backward";
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "8 elements to a thread, for any strides", nullptr,
       MERGANSER_IF_SM80(gate_backward_on_gpu)},
      {"cpu", Tier::cpu, "a row at a time", nullptr, gate_backward_on_cpu},
  });
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{
                                        field(Role::input, "grad_out", &Args::grad_out),
                                        field(Role::output, "grad_gate", &Args::grad_gate),
                                        field(Role::output, "grad_up", &Args::grad_up),
                                    });

  static void outputs(const Args& args, Outputs& out) {
    out.like("grad_gate", args.gate);
    out.like("grad_up", args.up);
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "gate", args.gate);
    const GateInputs inputs = check_inputs(check, checker, args);
    check.dtype("grad_out", args.grad_out, args.gate.dtype);
    return {inputs, checker.rows("grad_out", args.grad_out),
            checker.view("grad_gate", args.grad_gate), checker.view("grad_up", args.grad_up)};
  }
};

}  // namespace
}  // namespace rowwise

MERGANSER_OPERATOR(gated_activation, rowwise::Gate);
MERGANSER_OPERATOR(gated_activation_quantized, rowwise::QuantizedGate);
MERGANSER_OPERATOR(gated_activation_backward, rowwise::GateBackward);

}  // namespace merganser
