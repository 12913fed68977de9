#include "moe/layer/layer.h"

namespace merganser {
namespace moe_layer {
namespace {

// Of a matrix of float32.
View<1> row_of(const View<2>& matrix, int row) {
  View<1> view;
  view.data = matrix.at<float>(row);
  view.stride[0] = matrix.stride[1];
  return view;
}

View<2> as_row(const View<1>& vector) {
  View<2> view;
  view.data = vector.data;
  view.dtype = vector.dtype;
  view.stride[1] = vector.stride[0];
  return view;
}

// GateGradient has the maths.
struct MoeBackward : GroupedDefinition<MoeBackward, MoeBackwardArgs, Plan> {
  static constexpr std::string_view kName = "moe_backward";
  static constexpr auto kFields = std::tuple_cat(
      std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                 field(Role::input, "pre_activation", &Args::pre_activation)},
      kCommonFields, kQuantizationFields,
      std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                 field(Role::output, "grad_gate_up", &Args::grad_gate_up),
                 field(Role::output, "grad_down", &Args::grad_down),
                 field(Role::output, "grad_weights", &Args::grad_weights),
                 field(Role::output, "grad_gate_up_bias", &Args::grad_gate_up_bias),
                 field(Role::output, "grad_down_bias", &Args::grad_down_bias),
                 field(Role::output, "grad_shared_weights", &Args::grad_shared_weights)});

  static constexpr auto check_contents = check_ids;

  static void outputs(const Args& args, Outputs& out) {
    const auto gradient = [&](std::string_view name, std::string_view of, const Tensor& input) {
      out.add_if(out.wants({of}), name, out.of(input), out.any_float(input.dtype));
    };
    add_pre_activation(args, out);
    out.add_if(out.wants({"x"}), "grad_x", out.of(args.x), args.x.dtype);
    if (!args.gate_up_format) gradient("grad_gate_up", "gate_up", args.gate_up);
    if (!args.down_format) gradient("grad_down", "down", args.down);
    gradient("grad_weights", "weights", args.weights);
    if (args.gate_up_bias) gradient("grad_gate_up_bias", "gate_up_bias", *args.gate_up_bias);
    if (args.down_bias) gradient("grad_down_bias", "down_bias", *args.down_bias);
    if (args.shared_weights)
      gradient("grad_shared_weights", "shared_weights", *args.shared_weights);
  }

  static bool needs_grad_acc(const Args& args) {
    return args.grad_x || args.grad_gate_up || args.grad_gate_up_bias;
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, /*scaled=*/false, plan);
    const Groups& groups = layer.groups;
    layer.first.distinct("pre_activation", args.pre_activation);
    layer.first.distinct("grad_gate_up", args.grad_gate_up);
    layer.first.distinct("grad_down", args.grad_down);
    const Tensor grad_out = token_matrix(layer.slots, "grad_out", args.grad_out);
    if (args.batch_invariant) plan.add(InvariantRows("grad_out", grad_out));
    if (args.grad_down_bias) add_gradient_of_down_bias(layer, grad_out, *args.grad_down_bias, plan);

    const Tensor grad_acc =
        needs_grad_acc(args) ? plan.scratch(groups.rows, 2 * layer.width, args.x.dtype) : Tensor();
    const int shared = layer.slots.k() - layer.routed.k();
    const bool splits = shared > 0 && (args.grad_weights || args.grad_shared_weights);
    const std::optional<Tensor> of_all =
        splits ? for_all_slots(args.expert_ids, shared, DType::float32, plan) : args.grad_weights;
    const View<1> grad_weights = layer.slots.flat("grad_weights", of_all);
    if (of_all && args.down_bias) {
      // A weight's gradient has a term from the product and one from the bias.
      const View<2> terms(plan.scratch(2, groups.rows, DType::float32));
      add_through_down(args, layer, grad_out, grad_acc, row_of(terms, 0), plan);
      add_dots_with_bias(check, layer, grad_out, *args.down_bias, row_of(terms, 1), plan);
      plan.add(Summation{{{.count = 1, .rows = 2}, groups.rows, terms, as_row(grad_weights)}});
    } else {
      add_through_down(args, layer, grad_out, grad_acc, grad_weights, plan);
    }
    if (splits) {
      plan.add(
          SharedSlots{.tokens = layer.slots.tokens(),
                      .routed = layer.routed.k(),
                      .shared = shared,
                      .of_routed = by_token(check, "grad_weights", args.grad_weights),
                      .of_shared = by_token(check, "grad_shared_weights", args.grad_shared_weights),
                      .of_all = by_token(check, "workspace", of_all)});
    }
    if (args.grad_gate_up_bias) plan.add(Summation::of(groups, grad_acc, *args.grad_gate_up_bias));
    if (args.grad_gate_up)
      plan.add(Multiplication::ragged_k(groups, {grad_acc}, layer.x, *args.grad_gate_up));
    if (args.grad_x) {
      const Tensor grad_rows = plan.scratch(groups.rows, layer.columns, args.x.dtype);
      plan.add(plain(layer, {grad_acc}, layer.gate_up.transposed(), grad_rows));
      plan.add(Routing{layer.combine(grad_rows, {}, "grad_x", *args.grad_x)});
    }
  }

  // Gives whichever are wanted of grad_acc, grad_weights and grad_down.
  static void add_through_down(const Args& args, const Layer& layer, const Tensor& grad_out,
                               const Tensor& grad_acc, const View<1>& grad_weights, Plan& plan) {
    const Rows by_slot = layer.by_slot(grad_out);
    const std::size_t mark = plan.mark();
    // It holds g, and then the weighted hidden layer.
    const Tensor hidden = plan.scratch(layer.groups.rows, layer.width, args.x.dtype);
    const bool needs_g = needs_grad_acc(args) || args.grad_weights || args.grad_shared_weights;
    if (needs_g) plan.add(plain(layer, by_slot, layer.down.transposed(), hidden));

    const auto [gate, up] = gates_and_ups(args.pre_activation, args.gate_layout);
    const auto [grad_gate, grad_up] = gates_and_ups(grad_acc, args.gate_layout);
    plan.add(GateGradient{.slots = layer.groups.rows,
                          .width = static_cast<int>(layer.width),
                          .activation = args.activation,
                          .clamp = matmul::GateClamp(layer.gate_limit),
                          .row_of_slot = layer.row_of_slot,
                          .weights = layer.weights,
                          .gate = gate,
                          .up = up,
                          .g = needs_g ? View<2>(hidden) : View<2>(),
                          .grad_gate = grad_gate,
                          .grad_up = grad_up,
                          .weighted_hidden = args.grad_down ? View<2>(hidden) : View<2>(),
                          .grad_weights = grad_weights});
    if (args.grad_down)
      plan.add(Multiplication::ragged_k(layer.groups, by_slot, {hidden}, *args.grad_down));
    plan.release(mark);
  }

  static void add_gradient_of_down_bias(const Layer& layer, const Tensor& grad_out,
                                        const Tensor& grad_bias, Plan& plan) {
    const std::size_t mark = plan.mark();
    const Tensor weighted = plan.scratch(layer.groups.rows, layer.columns, grad_out.dtype);
    plan.add(Routing{routing::ScatterProblem{
        .tokens = layer.slots.tokens(),
        .k = layer.slots.k(),
        .rows = layer.groups.rows,
        .columns = layer.columns,
        .x = View<2>(grad_out),
        .row_of_slot = layer.row_of_slot,
        .weights = layer.weights,
        .out = layer.slots.named_rows("expert_ids", weighted, layer.groups.rows)}});
    plan.add(Summation::of(layer.groups, weighted, grad_bias));
    plan.release(mark);
  }

  // For each slot, its token's grad_out times its expert's bias. That is the gradient of the
  // weights in a combine of the biases, which takes them in the dtype of x.
  static void add_dots_with_bias(const Check& check, const Layer& layer, const Tensor& grad_out,
                                 Tensor bias, const View<1>& dots, Plan& plan) {
    const int experts = layer.groups.count;
    if (bias.dtype != grad_out.dtype) {
      const Tensor rounded = plan.scratch(experts, layer.columns, grad_out.dtype);
      plan.add(matmul::GradientPass{.rows = experts,
                                    .by_batch_rows = Divisor(experts),
                                    .columns = layer.columns,
                                    .grad_out = matmul::as_rows(check, "down_bias", bias),
                                    .grad_acc = matmul::as_rows(check, "workspace", rounded)});
      bias = rounded;
    }
    plan.add(Routing{routing::CombineBackwardProblem{.tokens = layer.slots.tokens(),
                                                     .k = layer.slots.k(),
                                                     .rows = experts,
                                                     .columns = layer.columns,
                                                     .grad_out = View<2>(grad_out),
                                                     .y = View<2>(bias),
                                                     .row_of_slot = layer.slots.indices(),
                                                     .weights = layer.weights,
                                                     .grad_weights = dots}});
  }
};

}  // namespace
}  // namespace moe_layer

MERGANSER_OPERATOR_WITH_WORKSPACE(moe_backward, moe_layer::MoeBackward);

}  // namespace merganser
