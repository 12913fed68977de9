// The gradients of grouped_gemm. They need the scatter and the row kernels of routing.
#include "moe/layer/plan.h"
#include "moe/routing/checker.h"

namespace merganser {
namespace moe_layer {
namespace {

using grouped::Layer;
using matmul::ProductChecker;
using routing::SlotChecker;

struct GroupedGemmBackward : GroupedDefinition<GroupedGemmBackward, GroupedGemmBackwardArgs, Plan> {
  static constexpr std::string_view kName = "grouped_gemm_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation)},
                     grouped::kCommonFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_weight", &Args::grad_weight),
                                field(Role::output, "grad_bias", &Args::grad_bias)});

  static constexpr auto check_contents = grouped::check_sizes_and_indices;

  static void outputs(const Args& args, Outputs& out) {
    const Sizes weight = out.of(args.weight);
    out.add_if(out.wants({"x"}), "grad_x", out.of(args.x), args.x.dtype);
    out.add_if(out.wants({"weight"}), "grad_weight", weight, out.any_float(args.weight.dtype));
    out.add_if(args.bias && out.wants({"bias"}), "grad_bias",
               {weight[0], grouped::product_sizes(args, out)[1]},
               out.any_float(args.bias.value_or(args.x).dtype));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = grouped::check_layer(check, args);
    const ProductChecker& product = layer.product;
    product.matrices("grad_out", args.grad_out, layer.shape(layer.columns));
    check.dtype("grad_out", args.grad_out, args.x.dtype);
    product.matrices("pre_activation", args.pre_activation, layer.shape(product.n()));
    product.distinct("grad_x", args.grad_x);
    product.distinct("grad_weight", args.grad_weight);

    if (args.batch_invariant) {
      plan.add(InvariantRows("x", args.x));
      plan.add(InvariantRows("grad_out", args.grad_out));
    }
    const Tensor grad_acc =
        grouped::add_gradient_of_acc(check, layer, args.grad_out, args.pre_activation, plan);
    if (args.grad_x) add_gradient_of_x(check, args, layer, grad_acc, *args.grad_x, plan);
    if (args.grad_weight) {
      plan.add(Multiplication::ragged_k(layer.groups, layer.rows, {grad_acc},
                                        transposed(*args.grad_weight, args.transpose_weight)));
    }
    if (args.grad_bias) plan.add(Summation::of(layer.groups, grad_acc, *args.grad_bias));
  }

  static void add_gradient_of_x(const Check& check, const Args& args, const Layer& layer,
                                const Tensor& grad_acc, const Tensor& grad_x, Plan& plan) {
    const Tensor grad_rows = args.row_indices
                                 ? plan.scratch(layer.groups.rows, layer.product.k(), args.x.dtype)
                                 : grad_x;
    plan.add(Multiplication::ragged_m(layer.groups, {grad_acc}, transposed(layer.product.b()),
                                      {.out = matrix_of(grad_rows)}));
    if (!args.row_indices) return;
    SlotChecker slots(check, "row_indices", *args.row_indices, SlotChecker::Slots::one);
    plan.add(Routing{routing::ScatterProblem{
        .tokens = slots.tokens(),
        .k = 1,
        .rows = slots.count("x", args.x.shape[0]),
        .columns = slots.columns("x", args.x),
        .x = slots.token_rows("row_indices", grad_rows),
        .row_of_slot = slots.indices(),
        .out = slots.matrix("grad_x", grad_x, static_cast<int>(args.x.shape[0]))}});
  }
};

// The product goes to `activated`, which the element-wise pass then replaces.
struct ActivationGradient
    : GroupedDefinition<ActivationGradient, GroupedGemmActivationGradientArgs, Plan> {
  static constexpr std::string_view kName = "grouped_gemm_activation_gradient";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "weight", &Args::weight),
      field(Role::input, "group_sizes", &Args::group_sizes),
      field(Role::input, "pre_activation", &Args::pre_activation),
      field(Role::input, "row_scale", &Args::row_scale),
      field(Role::input, "row_indices", &Args::row_indices),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "gate_layout", &Args::gate_layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "transpose_weight", &Args::transpose_weight),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_pre_activation", &Args::grad_pre_activation),
      field(Role::output, "activated", &Args::activated),
      field(Role::output, "grad_row_scale", &Args::grad_row_scale),
  };

  static constexpr auto check_contents = grouped::check_sizes_and_indices;

  static void outputs(const Args& args, Outputs& out) {
    const Sizes product = grouped::product_sizes(args, out);
    out.like("grad_pre_activation", args.pre_activation);
    out.add("activated", product, args.x.dtype);
    out.add_if(true, "grad_row_scale", product.leading(), out.any_float(DType::float32));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const auto [groups, rows] = grouped::check_grouped_rows(check, args);
    check.rank("weight", args.weight, 3, args.transpose_weight ? "E, N, K" : "E, K, N");
    const ProductChecker product(check, {"x", args.x},
                                 {"weight", args.weight, args.transpose_weight});
    check.shape("group_sizes", args.group_sizes, {args.weight.shape[0]}, "E");
    const Activation activation = args.activation.value_or(Activation::identity);
    product.activation(activation, args.gate_layout.has_value(), "a gate_layout");
    const float gate_limit = matmul::check_gate_limit(
        check, args.gate_limit, activation, args.gate_layout.has_value(), "a gate_layout");

    const matmul::Shape wide{2, {groups.rows, (args.gate_layout ? 2 : 1) * product.n()}};
    check.shape("pre_activation", args.pre_activation, wide.span(),
                args.gate_layout ? "M, 2N" : "M, N");
    check.dtype("pre_activation", args.pre_activation, args.x.dtype);
    product.distinct("grad_pre_activation", args.grad_pre_activation);
    product.distinct("activated", args.activated);
    check.operand("row_scale", args.row_scale, {groups.rows}, "M", kFloatTypes);
    product.distinct("grad_row_scale", args.grad_row_scale);

    const auto [gate, up] = gates_and_ups(args.pre_activation, args.gate_layout);
    const auto [grad_gate, grad_up] = gates_and_ups(args.grad_pre_activation, args.gate_layout);
    plan.add(
        Multiplication::ragged_m(groups, rows, product.b(), {.out = matrix_of(args.activated)}));
    plan.add(GateGradient{.slots = groups.rows,
                          .width = static_cast<int>(product.n()),
                          .activation = activation,
                          .clamp = matmul::GateClamp(gate_limit),
                          .weights = View<1>(args.row_scale),
                          .gate = gate,
                          .up = up,
                          .g = View<2>(args.activated),
                          .grad_gate = grad_gate,
                          .grad_up = grad_up,
                          .weighted_hidden = View<2>(args.activated),
                          .grad_weights = View<1>(args.grad_row_scale)});
  }
};

}  // namespace
}  // namespace moe_layer

MERGANSER_OPERATOR_WITH_WORKSPACE(grouped_gemm_backward, moe_layer::GroupedGemmBackward);
MERGANSER_OPERATOR_WITH_WORKSPACE(grouped_gemm_activation_gradient, moe_layer::ActivationGradient);

}  // namespace merganser
