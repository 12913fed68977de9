#include "core/contents.h"
#include "experts/plan.h"
#include "gemm/hopper/tilings.h"
#include "gemm/options.h"
#include "merganser/experts.h"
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
  std::int64_t columns;  // of the result

  [[nodiscard]] matmul::Shape shape(std::int64_t width) const { return {2, {groups.rows, width}}; }

  void per_group(const Check& check, std::string_view name,
                 const std::optional<Tensor>& tensor) const {
    if (!tensor) return;
    check.shape(name, *tensor, {groups.count, product.n()}, "E, N");
    check.dtype(name, *tensor, kFloatTypes);
  }
};

std::int64_t row_count(const GroupedGemmCommon& args) {
  return args.row_indices.value_or(args.x).shape[0];
}

Layer check_layer(const Check& check, const GroupedGemmCommon& args) {
  check.rank("x", args.x, 2, "M, K");
  check.rank("weight", args.weight, 3, args.transpose_weight ? "E, N, K" : "E, K, N");
  const ProductChecker product(check, {"x", args.x},
                               {"weight", args.weight, args.transpose_weight});
  check.shape("group_sizes", args.group_sizes, {args.weight.shape[0]}, "E");
  check.dtype("group_sizes", args.group_sizes, kIndexTypes);
  Rows rows{args.x};
  if (args.row_indices) {
    check.rank("row_indices", *args.row_indices, 1, "M");
    rows.indices =
        SlotChecker(check, "row_indices", *args.row_indices, SlotChecker::Slots::one).indices();
  }
  const Activation activation = args.activation.value_or(Activation::identity);
  const Layer layer{.product = product,
                    .groups = {.count = static_cast<int>(args.weight.shape[0]),
                               .rows = static_cast<int>(row_count(args)),
                               .sizes = View<1>(args.group_sizes)},
                    .rows = rows,
                    .activation = activation,
                    .columns = product.activated_columns(activation, args.gate_layout.has_value(),
                                                         "a gate_layout")};
  layer.per_group(check, "bias", args.bias);
  return layer;
}

void check_groups(const Check& check, const GroupedGemmCommon& args, const Context& context) {
  const std::vector<std::int64_t> sizes = entries_to_check(args.group_sizes, context);
  std::int64_t left = row_count(args);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    check.that(sizes[i] >= 0 && sizes[i] <= left, "group_sizes", "expected entry ", i,
               " from 0 to ", left, ", which is what is left of ", row_count(args), " rows, got ",
               sizes[i]);
    left -= sizes[i];
  }
  if (args.row_indices)
    routing::check_below(check, "row_indices", *args.row_indices, args.x.shape[0], context);
}

constexpr std::tuple kCommonFields{
    field(Role::input, "x", &GroupedGemmCommon::x),
    field(Role::input, "weight", &GroupedGemmCommon::weight),
    field(Role::input, "group_sizes", &GroupedGemmCommon::group_sizes),
    field(Role::input, "bias", &GroupedGemmCommon::bias),
    field(Role::input, "row_indices", &GroupedGemmCommon::row_indices),
    field(Role::option, "activation", &GroupedGemmCommon::activation),
    field(Role::option, "gate_layout", &GroupedGemmCommon::gate_layout),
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
    check_groups(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_layer(check, args);
    const ProductChecker& product = layer.product;
    product.output("out", args.out, layer.shape(layer.columns));
    product.output("pre_activation", args.pre_activation, layer.shape(product.n()));

    // Its rows go with the groups, and each serves all the rows of one.
    matmul::Matrix bias = matrix_of(args.bias);
    std::swap(bias.stride[kGroupAxis], bias.stride[matmul::kRowAxis]);
    Multiplication step = Multiplication::of_rows(layer.groups, layer.rows, product.b(),
                                                  {.affine = {.bias = bias},
                                                   .activation = layer.activation,
                                                   .gating = args.gate_layout,
                                                   .pre_activation = matrix_of(args.pre_activation),
                                                   .out = matrix_of(args.out)});
    if (args.tiling)
      step.grouped.product.tiling = matmul::hopper::parse_tiling(check, *args.tiling);
    plan.add(step);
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
    check_groups(Check(kName), args, context);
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
const Registration kBackward(Contract<GroupedGemmBackward>::describe);

}  // namespace
}  // namespace experts

std::size_t grouped_gemm_workspace_size(const GroupedGemmArgs& args) {
  return Contract<experts::GroupedGemm>::workspace_size(args);
}

void grouped_gemm(const GroupedGemmArgs& args, const Context& context) {
  Contract<experts::GroupedGemm>::run(args, context);
}

std::size_t grouped_gemm_backward_workspace_size(const GroupedGemmBackwardArgs& args) {
  return Contract<experts::GroupedGemmBackward>::workspace_size(args);
}

void grouped_gemm_backward(const GroupedGemmBackwardArgs& args, const Context& context) {
  Contract<experts::GroupedGemmBackward>::run(args, context);
}

}  // namespace merganser
