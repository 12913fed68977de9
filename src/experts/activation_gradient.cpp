#include "experts/checks.h"
#include "experts/plan.h"
#include "gemm/options.h"

namespace merganser {
namespace experts {
namespace {

// The product goes to `activated`, which the element-wise pass then replaces.
struct ActivationGradient
    : PlannedDefinition<ActivationGradient, GroupedGemmActivationGradientArgs> {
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

  static void check_contents(const Args& args, const Context& context) {
    check_sizes_and_indices(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const auto [groups, rows] = check_grouped_rows(check, args);
    check.rank("weight", args.weight, 3, args.transpose_weight ? "E, N, K" : "E, K, N");
    const matmul::ProductChecker product(check, {"x", args.x},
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
    product.output("grad_pre_activation", args.grad_pre_activation, wide);
    check.dtype("grad_pre_activation", args.grad_pre_activation, args.x.dtype);
    product.output("activated", args.activated, {2, {groups.rows, product.n()}});
    check.dtype("activated", args.activated, args.x.dtype);
    if (args.row_scale) {
      check.shape("row_scale", *args.row_scale, {groups.rows}, "M");
      check.dtype("row_scale", *args.row_scale, kFloatTypes);
    }
    product.output("grad_row_scale", args.grad_row_scale, {1, {groups.rows}});

    const auto [gate, up] = gates_and_ups(args.pre_activation, args.gate_layout);
    const auto [grad_gate, grad_up] = gates_and_ups(args.grad_pre_activation, args.gate_layout);
    plan.add(
        Multiplication::of_rows(groups, rows, product.b(), {.out = matrix_of(args.activated)}));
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

const Registration kActivationGradient(Contract<ActivationGradient>::describe);

}  // namespace
}  // namespace experts

std::size_t grouped_gemm_activation_gradient_workspace_size(
    const GroupedGemmActivationGradientArgs& args) {
  return Contract<experts::ActivationGradient>::workspace_size(args);
}

void grouped_gemm_activation_gradient(const GroupedGemmActivationGradientArgs& args,
                                      const Context& context) {
  Contract<experts::ActivationGradient>::run(args, context);
}

}  // namespace merganser
