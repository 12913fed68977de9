#include <cmath>
#include <vector>

#include "core/activation.h"
#include "core/option_checks.h"
#include "rowwise/common/variants.h"
#include "rowwise/gate/definition.h"
#include "rowwise/norm/quantized.h"
#include "rowwise/norm/splits.h"

namespace merganser {

namespace rowwise {
namespace {

template <typename Args>
NormInputs check_inputs(const Check& check, const RowChecker& checker, const Args& args,
                        const std::optional<Tensor>& inverse_deviation, bool centred) {
  check_not_negative(check, "eps", args.eps);
  check.that(std::isfinite(args.weight_offset), "weight_offset", "expected a finite number, got ",
             args.weight_offset);
  check.that(args.weight || args.weight_offset == 0, "weight_offset",
             "expected 0 with no weight, got ", args.weight_offset);
  return {.shape = checker.shape(),
          .x = checker.rows("x", args.x),
          .weight = checker.weights("weight", args.weight),
          .bias = checker.weights("bias", args.bias),
          .gate = checker.rows("gate", args.gate),
          .inverse_deviation = checker.per_row("inverse_deviation", inverse_deviation),
          .eps = static_cast<float>(args.eps),
          .weight_offset = static_cast<float>(args.weight_offset),
          .activation = args.gate_activation,
          .centred = centred,
          .batch_invariant = args.batch_invariant};
}

template <typename Args>
constexpr std::tuple kOptions{
    field(Role::option, "eps", &Args::eps),
    field(Role::option, "weight_offset", &Args::weight_offset),
    field(Role::option, "gate_activation", &Args::gate_activation),
    field(Role::option, "implementation", &Args::implementation),
    field(Role::option, "batch_invariant", &Args::batch_invariant),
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

  static void outputs(const Args& args, Outputs& out) {
    const Sizes x = out.of(args.x);
    out.add("out", x, out.any_float(args.x.dtype, "out_dtype"));
    if (args.residual)
      out.add("residual_out", x, out.any_float(args.residual->dtype, "residual_dtype"));
    for (const auto* name : {"mean", "inverse_deviation"})
      out.add_if(out.asks("statistics_dtype"), name, x.leading(), DType::float32);
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "x", args.x);
    Problem problem{check_inputs(check, checker, args, args.inverse_deviation, kCentred),
                    checker.rows("residual", args.residual), checker.view("out", args.out),
                    checker.view("residual_out", args.residual_out),
                    checker.per_row("mean", args.mean)};
    check.that(args.mean.has_value() == args.inverse_deviation.has_value(), "mean",
               "expected it exactly when inverse_deviation is given");
    check.that(!args.mean || problem.shape.columns > 0, "mean",
               "expected none for rows with no elements");
    return problem;
  }
};

struct QuantizedNorm {
  using Args = QuantizedNormArgs;
  using Problem = QuantizedNormProblem;

  static constexpr std::string_view kName = "rms_norm_quantized";
  static constexpr auto kFields = std::tuple_cat(
      std::tuple{
          field(Role::input, "x", &Args::x),
          field(Role::input, "weight", &Args::weight),
          field(Role::input, "bias", &Args::bias),
          field(Role::input, "residual", &Args::residual),
          field(Role::input, "gate", &Args::gate),
      },
      kOptions<Args>, kQuantizedFields,
      std::tuple{field(Role::output, "residual_out", &Args::residual_out)});

  static Refusal refusal(const Problem& p) {
    if (Refusal strided = gpu_refusal(p)) return strided;
    if (p.shape.empty() || !p.is_fused() ||
        config_for(p, {.multiprocessors = 1, .cluster_blocks = 1}).regular)
      return {};
    return "needs rows that are aligned to 16 bytes";
  }

  template <Tier kTier>
  static void launch(const Problem& p, const Context& context) {
    if (p.shape.empty()) return;
    if (p.is_fused()) {
      const int multiprocessors = device_info(context.device).multiprocessors;
      return launch_fused(
          p, config_for(p, {.multiprocessors = multiprocessors, .cluster_blocks = 1}), context);
    }
    const NormProblem norm = p.normalizing_into(context.workspace);
    run_on_gpu<kTier>(norm, context);
    gate_on_gpu(p.quantizing(norm), context);
  }

  static void launch_on_cpu(const Problem& p, const Context& context) {
    std::vector<std::byte> buffer(p.buffer_bytes());
    const NormProblem norm = p.normalizing_into(buffer.data());
    run_on_cpu(norm);
    gate_on_cpu(p.quantizing(norm), context);
  }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "up to 16 blocks to a row", refusal,
       MERGANSER_IF_SM90(launch<Tier::sm90>)},
      {"sm80", Tier::sm80, "up to one block to a row", refusal,
       MERGANSER_IF_SM80(launch<Tier::sm80>)},
      {"cpu", Tier::cpu, "the norm, and then the quantiser", nullptr, launch_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes x = out.of(args.x);
    state_quantized(x, args, out);
    if (args.residual)
      out.add("residual_out", x, out.any_float(args.residual->dtype, "residual_dtype"));
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "x", args.x);
    const NormInputs inputs = check_inputs(check, checker, args, {}, false);
    return {{inputs,
             checker.rows("residual", args.residual),
             inputs.x,
             checker.view("residual_out", args.residual_out),
             {}},
            check_quantized(check, checker, "x", args)};
  }

  static std::size_t workspace_size(const Problem& p) {
    return p.is_fused() ? 0 : p.buffer_bytes();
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

  static void outputs(const Args& args, Outputs& out) {
    const Sizes x = out.of(args.x);
    const auto gradient = [&](std::string_view name, const std::optional<Tensor>& input) {
      if (input) out.add(name, out.of(*input), out.any_float(input->dtype));
    };
    out.add("grad_x", x, out.any_float(args.x.dtype, "x_dtype"));
    out.add_if(out.asks("residual_dtype"), "grad_residual", x,
               out.any_float(args.x.dtype, "residual_dtype"));
    gradient("grad_weight", args.weight);
    gradient("grad_bias", args.bias);
    gradient("grad_gate", args.gate);
    out.add_if(false, "inverse_deviation", x.leading(), DType::float32);  // an input here
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "x", args.x);
    const NormInputs inputs = check_inputs(check, checker, args, args.inverse_deviation, kCentred);
    const auto rows_of = [&](const std::optional<Tensor>& weights) {
      if (!weights) return 0;
      return weights->rank == 1 ? 1 : inputs.shape.heads;
    };
    return {inputs,
            checker.rows("grad_out", args.grad_out),
            checker.rows("grad_residual_out", args.grad_residual_out),
            checker.view("grad_x", args.grad_x),
            checker.view("grad_residual", args.grad_residual),
            checker.view("grad_weight", args.grad_weight),
            checker.view("grad_bias", args.grad_bias),
            checker.view("grad_gate", args.grad_gate),
            rows_of(args.weight),
            rows_of(args.bias)};
  }

  static std::size_t workspace_size(const Problem& problem) { return partial_sums_bytes(problem); }
};

}  // namespace
}  // namespace rowwise

MERGANSER_OPERATOR(rms_norm, rowwise::Norm<false>);
MERGANSER_OPERATOR_WITH_WORKSPACE(rms_norm_quantized, rowwise::QuantizedNorm);
MERGANSER_OPERATOR(layer_norm, rowwise::Norm<true>);
MERGANSER_OPERATOR(rms_norm_backward, rowwise::NormBackward<false>);
MERGANSER_OPERATOR(layer_norm_backward, rowwise::NormBackward<true>);

std::size_t norm_backward_workspace_size(const NormBackwardArgs& args) {
  return Contract<rowwise::NormBackward<false>>::workspace_size(args);
}

}  // namespace merganser
