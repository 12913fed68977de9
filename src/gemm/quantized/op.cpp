// quantized_gemm and its backward pass. A dense product is one group with no sizes.
#include "gemm/grouped/gradient.h"
#include "gemm/quantized/checker.h"

namespace merganser {
namespace matmul::quantized {
namespace {

using grouped::GroupedDefinition;
using grouped::Layer;
using grouped::matrix_of;
using Plan = StepPlan<Multiplication, GradientPass, grouped::Summation, InvariantRows>;

constexpr auto kCommonFields = std::tuple_cat(
    kWeightFields,
    std::tuple{field(Role::input, "group_sizes", &QuantizedGemmCommon::group_sizes),
               field(Role::input, "bias", &QuantizedGemmCommon::bias),
               field(Role::option, "activation", &QuantizedGemmCommon::activation),
               field(Role::option, "gate_layout", &QuantizedGemmCommon::gate_layout),
               field(Role::option, "gate_limit", &QuantizedGemmCommon::gate_limit),
               field(Role::option, "implementation", &QuantizedGemmCommon::implementation),
               field(Role::option, "batch_invariant", &QuantizedGemmCommon::batch_invariant)});

// With its leading axes merged.
Tensor as_matrix(const Check& check, std::string_view name, const Tensor& tensor) {
  if (tensor.rank == 0) check.rank(name, tensor, 1, "..., columns");
  Tensor leading = tensor;
  const int last = --leading.rank;
  const Tensor matrix(tensor.data, tensor.dtype, tensor.device,
                      {leading.numel(), tensor.shape[last]},
                      {check.merged_stride(name, tensor, last), tensor.strides[last]});
  grouped::check_extents(check, name, matrix);
  return matrix;
}

std::optional<Tensor> as_matrix(const Check& check, std::string_view name,
                                const std::optional<Tensor>& tensor) {
  return tensor ? as_matrix(check, name, *tensor) : tensor;
}

Layer check_layer(const Check& check, const QuantizedGemmCommon& args, const Tensor& x,
                  const std::optional<Tensor>& row_indices, const Tensor& weight) {
  if (args.group_sizes) {
    return grouped::check_layer(check, {{x, *args.group_sizes, row_indices},
                                        weight,
                                        args.bias,
                                        args.activation,
                                        args.gate_layout,
                                        /*transpose_weight=*/true,
                                        args.implementation,
                                        args.gate_limit});
  }
  check.that(!row_indices, "row_indices", "expected none without group_sizes, got a tensor");
  const Tensor rows = as_matrix(check, "x", x);
  const auto product = ProductChecker::of_layer(check, "x", rows, "weight", weight);
  product.per_column("bias", args.bias);
  const Activation activation = args.activation.value_or(Activation::identity);
  const bool gated = args.gate_layout.has_value();
  return {.product = product,
          .groups = {.count = 1, .rows = static_cast<int>(product.m())},
          .rows = {rows},
          .activation = activation,
          .gate_layout = args.gate_layout,
          .gate_limit = check_gate_limit(check, args.gate_limit, activation, gated, "a gate"),
          .columns = product.activated_columns(activation, gated, "a gate")};
}

struct QuantizedGemm : GroupedDefinition<QuantizedGemm, QuantizedGemmArgs, Plan> {
  static constexpr std::string_view kName = "quantized_gemm";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "x", &Args::x),
                                field(Role::input, "row_indices", &Args::row_indices)},
                     kCommonFields,
                     std::tuple{field(Role::option, "tiling", &Args::tiling),
                                field(Role::option, "precision", &Args::precision),
                                field(Role::output, "out", &Args::out),
                                field(Role::output, "pre_activation", &Args::pre_activation)});

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    if (args.group_sizes)
      grouped::check_sizes_and_indices(check, {args.x, *args.group_sizes, args.row_indices},
                                       context);
  }

  static void outputs(const Args& args, Outputs& out) {
    const Size n = out.of(args.codes)[-2];
    const Sizes z =
        args.row_indices ? Sizes{out.of(*args.row_indices)[0], n} : out.of(args.x).with_last(n);
    out.add("out", args.gate_layout ? z.with_last(n / 2) : z,
            out.any_float(args.x.dtype, "out_dtype"));
    out.add_if(
        is_activated(args.activation, args.gate_layout.has_value()) && out.wants({"x", "bias"}),
        "pre_activation", z, out.any_float(args.x.dtype));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Weight weight = FormatChecker(check, args.format).weight("codes", args, args.x.dtype);
    const Layer layer = check_layer(check, args, args.x, args.row_indices, weight.values);
    Multiplication step(layer.groups, layer.rows, weight,
                        layer.fusion(args.bias, as_matrix(check, "out", args.out),
                                     as_matrix(check, "pre_activation", args.pre_activation)));
    step.invariant(args.batch_invariant)->tiled(check, args.tiling);
    step.round_to(check, "weight", args.precision, plan);
    if (args.batch_invariant) plan.add(InvariantRows("x", args.x));
    plan.add(step);
  }
};

struct QuantizedGemmBackward
    : GroupedDefinition<QuantizedGemmBackward, QuantizedGemmBackwardArgs, Plan> {
  static constexpr std::string_view kName = "quantized_gemm_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation)},
                     kCommonFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_bias", &Args::grad_bias)});

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    if (args.group_sizes)
      grouped::check_sizes_and_indices(check, {args.grad_out, *args.group_sizes}, context);
  }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes rows = out.of(args.grad_out);
    const Sizes weight = weight_sizes(args, out);
    const DType dtype = args.grad_out.dtype;
    out.add_if(false, "pre_activation", rows.with_last(weight[-2]), out.any_float(dtype));
    out.add_if(out.wants({"x"}), "grad_x", rows.with_last(weight[-1]), dtype);
    out.add_if(args.bias && out.wants({"bias"}), "grad_bias", weight.leading(),
               out.any_float(args.bias.value_or(args.grad_out).dtype));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    check.dtype("grad_out", args.grad_out, kFloatTypes);
    const Tensor grad_out = as_matrix(check, "grad_out", args.grad_out);
    const Weight weight = FormatChecker(check, args.format).weight("codes", args, grad_out.dtype);
    Tensor x = grad_out;  // only its shape and dtype count
    x.shape[1] = columns_of(weight.values);
    const Layer layer = check_layer(check, args, x, {}, weight.values);
    layer.product.matrices("grad_out", args.group_sizes ? args.grad_out : grad_out,
                           layer.shape(layer.columns));
    layer.product.distinct("grad_x", args.grad_x);

    if (args.batch_invariant) plan.add(InvariantRows("grad_out", args.grad_out));
    const Tensor grad_acc = grouped::add_gradient_of_acc(
        check, layer, grad_out, as_matrix(check, "pre_activation", args.pre_activation), plan);
    if (args.grad_x) {
      plan.add(Multiplication(layer.groups, {grad_acc}, weight.transposed(),
                              {.out = matrix_of(as_matrix(check, "grad_x", args.grad_x))})
                   .invariant(args.batch_invariant));
    }
    if (args.grad_bias) {
      plan.add(grouped::Summation::of(layer.groups, grad_acc,
                                      as_matrix(check, "grad_bias", *args.grad_bias)));
    }
  }
};

}  // namespace
}  // namespace matmul::quantized

MERGANSER_OPERATOR_WITH_WORKSPACE(quantized_gemm, matmul::quantized::QuantizedGemm);
MERGANSER_OPERATOR_WITH_WORKSPACE(quantized_gemm_backward,
                                  matmul::quantized::QuantizedGemmBackward);

}  // namespace merganser
