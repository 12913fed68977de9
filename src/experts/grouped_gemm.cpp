#include "experts/checks.h"
#include "experts/plan.h"
#include "gemm/options.h"
#include "routing/rows/checker.h"

namespace merganser {
namespace experts {
namespace {

using matmul::ProductChecker;
using matmul::transposed;
using routing::SlotChecker;

// What the forward and the backward pass both know once the inputs are checked.
struct Layer {
  ProductChecker product;
  Groups groups;
  Rows rows;
  Activation activation;
  float gate_limit;
  std::int64_t columns;  // of the result

  [[nodiscard]] matmul::Shape shape(std::int64_t width) const { return {2, {groups.rows, width}}; }

  void per_group(const Check& check, std::string_view name,
                 const std::optional<Tensor>& tensor) const {
    if (!tensor) return;
    check.shape(name, *tensor, {groups.count, product.n()}, "E, N");
    check.dtype(name, *tensor, kFloatTypes);
  }
};

Layer check_layer(const Check& check, const GroupedGemmCommon& args,
                  std::span<const DType> dtypes = kFloatTypes) {
  const auto [groups, rows] = check_grouped_rows(check, args);
  check.rank("weight", args.weight, 3, args.transpose_weight ? "E, N, K" : "E, K, N");
  const ProductChecker product(check, {"x", args.x}, {"weight", args.weight, args.transpose_weight},
                               dtypes);
  check.shape("group_sizes", args.group_sizes, {args.weight.shape[0]}, "E");
  const Activation activation = args.activation.value_or(Activation::identity);
  const Layer layer{
      .product = product,
      .groups = groups,
      .rows = rows,
      .activation = activation,
      .gate_limit = matmul::check_gate_limit(check, args.gate_limit, activation,
                                             args.gate_layout.has_value(), "a gate_layout"),
      .columns =
          product.activated_columns(activation, args.gate_layout.has_value(), "a gate_layout")};
  layer.per_group(check, "bias", args.bias);
  return layer;
}

Multiplication forward(const GroupedGemmCommon& args, const Layer& layer, const Tensor& out,
                       const std::optional<Tensor>& pre_activation) {
  const ProductChecker& product = layer.product;
  product.output("out", out, layer.shape(layer.columns));
  product.output("pre_activation", pre_activation, layer.shape(product.n()));

  // Its rows go with the groups, and each serves all the rows of one.
  matmul::Matrix bias = matrix_of(args.bias);
  std::swap(bias.stride[kGroupAxis], bias.stride[matmul::kRowAxis]);
  return Multiplication::of_rows(layer.groups, layer.rows, product.b(),
                                 {.affine = {.bias = bias},
                                  .activation = layer.activation,
                                  .gating = args.gate_layout,
                                  .gate_limit = layer.gate_limit,
                                  .pre_activation = matrix_of(pre_activation),
                                  .out = matrix_of(out)});
}

constexpr std::tuple kCommonFields{
    field(Role::input, "x", &GroupedGemmCommon::x),
    field(Role::input, "weight", &GroupedGemmCommon::weight),
    field(Role::input, "group_sizes", &GroupedGemmCommon::group_sizes),
    field(Role::input, "bias", &GroupedGemmCommon::bias),
    field(Role::input, "row_indices", &GroupedGemmCommon::row_indices),
    field(Role::option, "activation", &GroupedGemmCommon::activation),
    field(Role::option, "gate_layout", &GroupedGemmCommon::gate_layout),
    field(Role::option, "gate_limit", &GroupedGemmCommon::gate_limit),
    field(Role::option, "transpose_weight", &GroupedGemmCommon::transpose_weight),
    field(Role::option, "implementation", &GroupedGemmCommon::implementation),
};

struct GroupedGemm : PlannedDefinition<GroupedGemm, GroupedGemmArgs> {
  static constexpr std::string_view kName = "grouped_gemm";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields, std::tuple{field(Role::option, "tiling", &Args::tiling),
                                field(Role::output, "out", &Args::out),
                                field(Role::output, "pre_activation", &Args::pre_activation)});

  static void check_contents(const Args& args, const Context& context) {
    check_sizes_and_indices(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    plan.add(forward(args, check_layer(check, args), args.out, args.pre_activation)
                 .tiled(check, args.tiling));
  }
};

struct GroupedGemmScaled : PlannedDefinition<GroupedGemmScaled, GroupedGemmScaledArgs> {
  static constexpr std::string_view kName = "grouped_gemm_scaled";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields,
      std::tuple{field(Role::input, "x_scale", &Args::x_scale),
                 field(Role::input, "weight_scale", &Args::weight_scale),
                 field(Role::option, "transpose_weight_scale", &Args::transpose_weight_scale),
                 field(Role::option, "tiling", &Args::tiling),
                 field(Role::output, "out", &Args::out)});

  static void check_contents(const Args& args, const Context& context) {
    check_sizes_and_indices(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_layer(check, args, kScaledTypes);
    if (args.gate_layout == GateLayout::concat) check_scaled_halves(check, "weight", layer.columns);
    check.shape("x_scale", args.x_scale, {args.x.shape[0], blocks_in(layer.product.k())},
                "M, K / 128");
    check.dtype("x_scale", args.x_scale, DType::float32);
    const bool n_first = args.transpose_weight_scale.value_or(args.transpose_weight);
    check_block_scales(check, "weight_scale", args.weight_scale,
                       transposed(layer.product.b(), !n_first),
                       n_first ? "E, N / 128, K / 128" : "E, K / 128, N / 128");
    plan.add(forward(args, layer, args.out, {})
                 .scaled(args.x_scale, transposed(args.weight_scale, !n_first))
                 .tiled(check, args.tiling));
  }
};

struct GroupedGemmBackward : PlannedDefinition<GroupedGemmBackward, GroupedGemmBackwardArgs> {
  static constexpr std::string_view kName = "grouped_gemm_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation)},
                     kCommonFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_weight", &Args::grad_weight),
                                field(Role::output, "grad_bias", &Args::grad_bias)});

  static void check_contents(const Args& args, const Context& context) {
    check_sizes_and_indices(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_layer(check, args);
    const ProductChecker& product = layer.product;
    product.matrices("grad_out", args.grad_out, layer.shape(layer.columns));
    check.dtype("grad_out", args.grad_out, args.x.dtype);
    product.matrices("pre_activation", args.pre_activation, layer.shape(product.n()));
    product.output("grad_x", args.grad_x, {2, args.x.shape});
    product.output("grad_weight", args.grad_weight, {3, args.weight.shape});
    layer.per_group(check, "grad_bias", args.grad_bias);

    const Tensor grad_sums = add_gradient_of_sums(check, args, layer, plan);
    if (args.grad_x) add_gradient_of_x(check, args, layer, grad_sums, *args.grad_x, plan);
    if (args.grad_weight) {
      plan.add(Multiplication::of_depth(layer.groups, layer.rows, {grad_sums},
                                        transposed(*args.grad_weight, args.transpose_weight)));
    }
    if (args.grad_bias) {
      plan.add(Summation{{.groups = layer.groups,
                          .columns = static_cast<int>(product.n()),
                          .in = View<2>(grad_sums),
                          .out = View<2>(args.grad_bias)}});
    }
  }

  // The pass takes the rows past the last group too, but no later step reads those.
  static Tensor add_gradient_of_sums(const Check& check, const Args& args, const Layer& layer,
                                     Plan& plan) {
    if (layer.activation == Activation::identity && !args.gate_layout) return args.grad_out;
    check.that(args.pre_activation.has_value(), "pre_activation",
               "expected it with an activation or a gate, got none");
    const Tensor grad_sums = plan.scratch(layer.groups.rows, layer.product.n(), args.x.dtype);
    plan.add(matmul::GradientPass{
        .rows = layer.groups.rows,
        .by_batch_rows = Divisor(layer.groups.rows),
        .columns = static_cast<int>(layer.columns),
        .activation = layer.activation,
        .gated = args.gate_layout.has_value(),
        .layout = args.gate_layout.value_or(GateLayout::concat),
        .clamp = matmul::GateClamp(layer.gate_limit),
        .grad_out = matmul::as_rows(check, "grad_out", args.grad_out),
        .pre_activation = matmul::as_rows(check, "pre_activation", args.pre_activation),
        .grad_sums = matmul::as_rows(check, "workspace", grad_sums)});
    return grad_sums;
  }

  static void add_gradient_of_x(const Check& check, const Args& args, const Layer& layer,
                                const Tensor& grad_sums, const Tensor& grad_x, Plan& plan) {
    check.dtype("grad_x", grad_x, args.x.dtype);
    const Tensor grad_rows = args.row_indices
                                 ? plan.scratch(layer.groups.rows, layer.product.k(), args.x.dtype)
                                 : grad_x;
    plan.add(Multiplication::of_rows(layer.groups, {grad_sums}, transposed(layer.product.b()),
                                     {.out = matrix_of(grad_rows)}));
    if (!args.row_indices) return;
    SlotChecker slots(check, "row_indices", *args.row_indices, SlotChecker::Slots::one);
    plan.add_routing(
        routing::ScatterProblem{.tokens = slots.tokens(),
                                .k = 1,
                                .rows = slots.count("x", args.x.shape[0]),
                                .columns = slots.columns("x", args.x),
                                .x = slots.token_rows("row_indices", grad_rows),
                                .row_of_slot = slots.indices(),
                                .out = slots.named_rows("grad_x", grad_x, args.x.shape[0])});
  }
};

const Registration kForward(Contract<GroupedGemm>::describe);
const Registration kScaled(Contract<GroupedGemmScaled>::describe);
const Registration kBackward(Contract<GroupedGemmBackward>::describe);

}  // namespace
}  // namespace experts

std::size_t grouped_gemm_workspace_size(const GroupedGemmArgs& args) {
  return Contract<experts::GroupedGemm>::workspace_size(args);
}

void grouped_gemm(const GroupedGemmArgs& args, const Context& context) {
  Contract<experts::GroupedGemm>::run(args, context);
}

std::size_t grouped_gemm_scaled_workspace_size(const GroupedGemmScaledArgs& args) {
  return Contract<experts::GroupedGemmScaled>::workspace_size(args);
}

void grouped_gemm_scaled(const GroupedGemmScaledArgs& args, const Context& context) {
  Contract<experts::GroupedGemmScaled>::run(args, context);
}

std::size_t grouped_gemm_backward_workspace_size(const GroupedGemmBackwardArgs& args) {
  return Contract<experts::GroupedGemmBackward>::workspace_size(args);
}

void grouped_gemm_backward(const GroupedGemmBackwardArgs& args, const Context& context) {
  Contract<experts::GroupedGemmBackward>::run(args, context);
}

}  // namespace merganser
