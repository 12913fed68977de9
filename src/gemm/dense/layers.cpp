// The operators whose weights are [N, K]: linear, gated_linear and mlp.
#include "gemm/common/options.h"
#include "gemm/dense/plan.h"
#include "gemm/mainloop/sm90/config.h"

namespace merganser {
namespace matmul {
namespace {

void layer_outputs(const auto& args, Outputs& out, bool gated) {
  const Sizes z = out.of(args.x).with_last(out.of(args.weight)[0]);
  out.add("out", gated ? z.with_last(z[-1] / 2) : z, out.any_float(args.x.dtype));
  out.add_if(is_activated(args.activation, gated) && out.wants({"x", "weight", "bias"}),
             "pre_activation", z, out.any_float(args.x.dtype));
}

template <typename Args>
void lower_layer(const Check& check, const Args& args, Activation activation,
                 std::optional<GateLayout> gating, std::optional<double> gate_limit, Plan& plan) {
  const auto layer = ProductChecker::of_layer(check, "x", args.x, "weight", args.weight);
  std::ignore = layer.activated_columns(activation, gating.has_value(), "gated_linear");
  layer.per_column("bias", args.bias);
  layer.distinct("out", args.out);
  layer.distinct("pre_activation", args.pre_activation);
  if (args.batch_invariant) plan.add(InvariantRows("x", args.x));
  plan.add(Multiplication({.a = args.x,
                           .b = args.weight,
                           .bias = args.bias,
                           .pre_activation = args.pre_activation,
                           .out = args.out,
                           .activation = activation,
                           .gating = gating,
                           .gate_limit = check_gate_limit(check, gate_limit, activation,
                                                          gating.has_value(), "gated_linear"),
                           .tiling = sm90::parse_tiling(check, args.tiling),
                           .batch_invariant = args.batch_invariant}));
}

struct Linear : DenseDefinition<Linear, LinearArgs> {
  static constexpr std::string_view kName = "linear";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "weight", &Args::weight),
      field(Role::input, "bias", &Args::bias),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "out", &Args::out),
      field(Role::output, "pre_activation", &Args::pre_activation),
  };

  static void outputs(const Args& args, Outputs& out) { layer_outputs(args, out, false); }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    lower_layer(check, args, args.activation.value_or(Activation::identity), std::nullopt,
                std::nullopt, plan);
  }
};

struct GatedLinear : DenseDefinition<GatedLinear, GatedLinearArgs> {
  static constexpr std::string_view kName = "gated_linear";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "weight", &Args::weight),
      field(Role::input, "bias", &Args::bias),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "layout", &Args::layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "out", &Args::out),
      field(Role::output, "pre_activation", &Args::pre_activation),
  };

  static void outputs(const Args& args, Outputs& out) { layer_outputs(args, out, true); }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    lower_layer(check, args, args.activation, args.layout, args.gate_limit, plan);
  }
};

struct MlpLayers {
  ProductChecker up;
  ProductChecker down;
  float gate_limit;
};

template <typename Args>
MlpLayers check_layers(const Check& check, const Tensor& x, const Args& args) {
  const auto up = ProductChecker::of_layer(check, "x", x, "up", args.up);
  const Shape hidden =
      up.shape(up.activated_columns(args.activation, args.layout.has_value(), "a layout"));
  const Tensor like_hidden(nullptr, x.dtype, {}, hidden.span());
  return {up, ProductChecker::of_layer(check, "the hidden layer", like_hidden, "down", args.down),
          check_gate_limit(check, args.gate_limit, args.activation, args.layout.has_value(),
                           "a layout")};
}

struct Mlp : DenseDefinition<Mlp, MlpArgs> {
  static constexpr std::string_view kName = "mlp";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "up", &Args::up),
      field(Role::input, "down", &Args::down),
      field(Role::input, "up_bias", &Args::up_bias),
      field(Role::input, "down_bias", &Args::down_bias),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "layout", &Args::layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "down_tiling", &Args::down_tiling),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "out", &Args::out),
      field(Role::output, "pre_activation", &Args::pre_activation),
  };

  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes x = out.of(args.x);
    out.add("out", x.with_last(out.of(args.down)[0]), out.any_float(args.x.dtype));
    out.add_if(out.wants({"x", "up", "down", "up_bias"}), "pre_activation",
               x.with_last(out.of(args.up)[0]), out.any_float(args.x.dtype));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const auto [up, down, gate_limit] = check_layers(check, args.x, args);
    up.per_column("up_bias", args.up_bias);
    down.per_column("down_bias", args.down_bias);
    down.distinct("out", args.out);
    up.distinct("pre_activation", args.pre_activation);

    if (args.batch_invariant) plan.add(InvariantRows("x", args.x));
    const Tensor hidden = plan.scratch(down.shape(down.k()).span(), args.x.dtype);
    plan.add(Multiplication({.a = args.x,
                             .b = args.up,
                             .bias = args.up_bias,
                             .pre_activation = args.pre_activation,
                             .out = hidden,
                             .activation = args.activation,
                             .gating = args.layout,
                             .gate_limit = gate_limit,
                             .tiling = sm90::parse_tiling(check, args.tiling),
                             .batch_invariant = args.batch_invariant}));
    plan.add(Multiplication({.a = hidden,
                             .b = args.down,
                             .bias = args.down_bias,
                             .out = args.out,
                             .tiling = sm90::parse_tiling(check, args.down_tiling, "down_tiling"),
                             .batch_invariant = args.batch_invariant}));
  }
};

// The product that carries the gradient through `down` also carries it through the activation, and
// gives the hidden layer again, which the forward pass therefore does not keep.
struct MlpBackward : DenseDefinition<MlpBackward, MlpBackwardArgs> {
  static constexpr std::string_view kName = "mlp_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "grad_out", &Args::grad_out),
      field(Role::input, "x", &Args::x),
      field(Role::input, "up", &Args::up),
      field(Role::input, "down", &Args::down),
      field(Role::input, "pre_activation", &Args::pre_activation),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "layout", &Args::layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "grad_x", &Args::grad_x),
      field(Role::output, "grad_up", &Args::grad_up),
      field(Role::output, "grad_down", &Args::grad_down),
      field(Role::output, "grad_up_bias", &Args::grad_up_bias),
      field(Role::output, "grad_down_bias", &Args::grad_down_bias),
  };

  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes up = out.of(args.up);
    const Sizes down = out.of(args.down);
    add_gradient(out, "grad_x", "x_dtype", out.of(args.grad_out).with_last(up[-1]));
    add_gradient(out, "grad_up", "up_dtype", up);
    add_gradient(out, "grad_down", "down_dtype", down);
    add_gradient(out, "grad_up_bias", "up_bias_dtype", {up[0]});
    add_gradient(out, "grad_down_bias", "down_bias_dtype", {down[0]});
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    check.that(args.x || !args.grad_up, "x", "expected it with grad_up, got none");
    // If it is absent it is not read, so its sizes stand in for it.
    const Tensor x = args.x.value_or(
        Tensor(nullptr, args.up.dtype, {}, {rows_of(args.grad_out), columns_of(args.up)}));
    check.rank("x", x, 2, "M, K");
    const auto [up, down, gate_limit] = check_layers(check, x, args);
    up.matrices("pre_activation", args.pre_activation, up.shape(up.n()));
    down.matrices("grad_out", args.grad_out, down.shape(down.n()));
    up.distinct("grad_x", args.grad_x);
    up.distinct("grad_up", args.grad_up);
    down.distinct("grad_down", args.grad_down);
    const bool reaches_up = args.grad_x || args.grad_up || args.grad_up_bias;
    const bool multiplied = reaches_up || args.grad_down;
    check.that(!multiplied || args.pre_activation, "pre_activation", "expected a tensor, got none");

    if (args.batch_invariant && args.grad_up) plan.add(InvariantRows("x", x));
    const Tensor grad_out = add_gradient_pass(plan, check, down,
                                              {.grad_out = args.grad_out,
                                               .grad_bias = args.grad_down_bias,
                                               .batch_invariant = args.batch_invariant},
                                              multiplied);
    if (!multiplied) return;

    const Tensor grad_z = plan.scratch(up.shape(up.n()).span(), x.dtype);
    Operands through{.a = grad_out,
                     .b = transposed(args.down),
                     .pre_activation = args.pre_activation,
                     .out = grad_z,
                     .activation = args.activation,
                     .gating = args.layout,
                     .gate_limit = gate_limit,
                     .backward = true,
                     .batch_invariant = args.batch_invariant};
    // If only the hidden layer is wanted, K = 0 leaves just the epilogue.
    if (!reaches_up) through.a.shape[1] = through.b.shape[1] = 0;
    if (args.grad_down) through.activated = plan.scratch(down.shape(down.k()).span(), x.dtype);
    plan.add(Multiplication(through));
    if (through.activated) add_gradient_of_b(plan, grad_out, *through.activated, args.grad_down);

    add_gradient_pass(plan, check, up, {.grad_out = grad_z, .grad_bias = args.grad_up_bias}, false);
    add_gradient_of_a(plan, grad_z, args.up, args.grad_x, args.batch_invariant);
    add_gradient_of_b(plan, grad_z, x, args.grad_up);
  }
};

}  // namespace
}  // namespace matmul

MERGANSER_OPERATOR(linear, matmul::Linear);
MERGANSER_OPERATOR(gated_linear, matmul::GatedLinear);
MERGANSER_OPERATOR_WITH_WORKSPACE(mlp, matmul::Mlp);
MERGANSER_OPERATOR_WITH_WORKSPACE(mlp_backward, matmul::MlpBackward);

}  // namespace merganser
