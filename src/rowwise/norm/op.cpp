#include <cmath>

#include "core/activation.h"
#include "rowwise/common/variants.h"
#include "rowwise/norm/splits.h"

namespace merganser {

namespace rowwise {
namespace {

template <typename Args>
NormInputs check_inputs(const Check& check, const RowChecker& checker, const Args& args,
                        bool centred) {
  check.that(args.eps >= 0 && std::isfinite(args.eps), "eps",
             "expected a finite number of at least 0, got ", args.eps);
  check.that(std::isfinite(args.weight_offset), "weight_offset", "expected a finite number, got ",
             args.weight_offset);
  check.that(args.weight || args.weight_offset == 0, "weight_offset",
             "expected 0 with no weight, got ", args.weight_offset);
  return {.shape = checker.shape(),
          .x = checker.rows("x", args.x),
          .weight = checker.weights("weight", args.weight),
          .bias = checker.weights("bias", args.bias),
          .gate = checker.rows("gate", args.gate),
          .inverse_deviation = checker.statistic("inverse_deviation", args.inverse_deviation),
          .eps = static_cast<float>(args.eps),
          .weight_offset = static_cast<float>(args.weight_offset),
          .activation = args.gate_activation,
          .centred = centred};
}

void check_paired(const Check& check, std::string_view name, const std::optional<Tensor>& output,
                  std::string_view input_name, const std::optional<Tensor>& input) {
  check.that(output.has_value() == input.has_value(), name, "expected it exactly when ", input_name,
             " is given");
  if (output && input)
    check.shape(name, *output, std::span(input->shape).first(input->rank), input_name);
}

template <typename Args>
constexpr std::tuple kOptions{
    field(Role::option, "eps", &Args::eps),
    field(Role::option, "weight_offset", &Args::weight_offset),
    field(Role::option, "gate_activation", &Args::gate_activation),
    field(Role::option, "implementation", &Args::implementation),
};

template <bool kCentred>
struct Norm {
  using Args = NormArgs;
  using Problem = NormProblem;

  static constexpr std::string_view kName = kCentred ? "layer_norm" : "rms_norm";
  static constexpr auto kFields = std::tuple_cat(
      std::tuple{
          field(Role::input, "x", &Args::x),
          field(Role::input, "weight", &Args::weight),
          field(Role::input, "bias", &Args::bias),
          field(Role::input, "residual", &Args::residual),
          field(Role::input, "gate", &Args::gate),
          field(Role::output, "out", &Args::out),
          field(Role::output, "residual_out", &Args::residual_out),
          field(Role::output, "mean", &Args::mean),
          field(Role::output, "inverse_deviation", &Args::inverse_deviation),
      },
      kOptions<Args>);
  static constexpr auto kVariants = row_variants<Problem>();

  static Problem check(const Args& args) {
    const Check check(kName);
    const RowChecker checker(check, "x", args.x);
    Problem problem{check_inputs(check, checker, args, kCentred),
                    checker.rows("residual", args.residual), checker.rows("out", args.out),
                    checker.rows("residual_out", args.residual_out),
                    checker.statistic("mean", args.mean)};
    check_paired(check, "mean", args.mean, "inverse_deviation", args.inverse_deviation);
    check.that(!args.mean || problem.shape.columns > 0, "mean",
               "expected none for rows with no elements");
    check_paired(check, "residual_out", args.residual_out, "residual", args.residual);
    return problem;
  }
};

template <bool kCentred>
struct NormBackward {
  using Args = NormBackwardArgs;
  using Problem = NormBackwardProblem;

  static constexpr std::string_view kName = kCentred ? "layer_norm_backward" : "rms_norm_backward";
  static constexpr auto kFields = std::tuple_cat(
      std::tuple{
          field(Role::input, "x", &Args::x),
          field(Role::input, "weight", &Args::weight),
          field(Role::input, "bias", &Args::bias),
          field(Role::input, "gate", &Args::gate),
          field(Role::input, "grad_out", &Args::grad_out),
          field(Role::input, "grad_residual_out", &Args::grad_residual_out),
          field(Role::input, "inverse_deviation", &Args::inverse_deviation),
          field(Role::output, "grad_x", &Args::grad_x),
          field(Role::output, "grad_residual", &Args::grad_residual),
          field(Role::output, "grad_weight", &Args::grad_weight),
          field(Role::output, "grad_bias", &Args::grad_bias),
          field(Role::output, "grad_gate", &Args::grad_gate),
      },
      kOptions<Args>);
  static constexpr auto kVariants = row_variants<Problem>();

  static Problem check(const Args& args) {
    const Check check(kName);
    const RowChecker checker(check, "x", args.x);
    const NormInputs inputs = check_inputs(check, checker, args, kCentred);
    check_paired(check, "grad_weight", args.grad_weight, "weight", args.weight);
    check_paired(check, "grad_bias", args.grad_bias, "bias", args.bias);
    check_paired(check, "grad_gate", args.grad_gate, "gate", args.gate);
    const auto rows_of = [&](const std::optional<Tensor>& weights) {
      if (!weights) return 0;
      return weights->rank == 1 ? 1 : inputs.shape.heads;
    };
    return {inputs,
            checker.rows("grad_out", args.grad_out),
            checker.rows("grad_residual_out", args.grad_residual_out),
            checker.rows("grad_x", args.grad_x),
            checker.rows("grad_residual", args.grad_residual),
            checker.weights("grad_weight", args.grad_weight),
            checker.weights("grad_bias", args.grad_bias),
            checker.rows("grad_gate", args.grad_gate),
            rows_of(args.weight),
            rows_of(args.bias)};
  }

  static std::size_t workspace_size(const Problem& problem) { return partial_sums_bytes(problem); }
};

const Registration kRms(Contract<Norm<false>>::describe);
const Registration kLayer(Contract<Norm<true>>::describe);
const Registration kRmsBackward(Contract<NormBackward<false>>::describe);
const Registration kLayerBackward(Contract<NormBackward<true>>::describe);

}  // namespace
}  // namespace rowwise

void rms_norm(const NormArgs& args, const Context& context) {
  Contract<rowwise::Norm<false>>::run(args, context);
}

void layer_norm(const NormArgs& args, const Context& context) {
  Contract<rowwise::Norm<true>>::run(args, context);
}

void rms_norm_backward(const NormBackwardArgs& args, const Context& context) {
  Contract<rowwise::NormBackward<false>>::run(args, context);
}

void layer_norm_backward(const NormBackwardArgs& args, const Context& context) {
  Contract<rowwise::NormBackward<true>>::run(args, context);
}

std::size_t norm_backward_workspace_size(const NormBackwardArgs& args) {
  return Contract<rowwise::NormBackward<false>>::workspace_size(args);
}

}  // namespace merganser
