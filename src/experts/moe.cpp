#include "experts/plan.h"
#include "gemm/options.h"
#include "merganser/experts.h"
#include "routing/rows/checker.h"

namespace merganser {
namespace experts {
namespace {

using matmul::transposed;
using routing::SlotChecker;

// The checked inputs, with the slots sorted by expert.
struct Layer {
  SlotChecker slots;
  matmul::ProductChecker first;  // of x and gate_up
  int columns;                   // D
  std::int64_t width;            // I
  View<1> weights;
  View<1> row_of_slot;
  Groups groups;
  Rows x;  // its indices are token_of_row

  [[nodiscard]] matmul::Shape pre_activation_shape() const { return {2, {groups.rows, 2 * width}}; }

  // Adds up the rows of each token's slots.
  [[nodiscard]] routing::CombineProblem combine(const Tensor& rows, const View<1>& factors,
                                                std::string_view name, const Tensor& out) const {
    return {.tokens = slots.tokens(),
            .k = slots.k(),
            .rows = groups.rows,
            .columns = columns,
            .y = slots.named_rows("expert_out", rows, groups.rows),
            .row_of_slot = row_of_slot,
            .weights = factors,
            .out = slots.token_rows(name, out)};
  }
};

// The backward pass sorts again, so that a caller has no maps to keep.
Layer check_and_sort(const Check& check, const MoeCommon& args, Plan& plan) {
  SlotChecker slots(check, "expert_ids", args.expert_ids, SlotChecker::Slots::last_axis);
  const int columns = slots.columns("x", args.x);
  const View<2> tokens = slots.token_rows("x", args.x);
  const Tensor x(tokens.data, tokens.dtype, {}, {slots.tokens(), columns},
                 {tokens.stride[0], tokens.stride[1]});
  check.rank("gate_up", args.gate_up, 3, "E, 2I, D");
  const matmul::ProductChecker first(check, {"x", x}, {"gate_up", args.gate_up, true});
  const std::int64_t width = first.activated_columns(args.activation, true, "a gate");
  check.that(args.gate_up.shape[0] <= routing::kMaxSortedExperts, "gate_up", "expected at most ",
             routing::kMaxSortedExperts, " experts, got ", args.gate_up.shape[0]);
  const int experts = static_cast<int>(args.gate_up.shape[0]);
  check.shape("down", args.down, {experts, columns, width}, "E, D, I");
  check.dtype("down", args.down, x.dtype);

  const int rows = slots.tokens() * slots.k();
  const routing::ExpertSortProblem sort{
      .tokens = slots.tokens(),
      .k = slots.k(),
      .experts = experts,
      .expert_ids = slots.indices(),
      .token_of_row = View<1>(plan.scratch(rows, DType::int32)),
      .row_of_slot = View<1>(plan.scratch(rows, DType::int32)),
      .group_sizes = View<1>(plan.scratch(experts, DType::int32))};
  plan.add_routing(sort);
  return {.slots = slots,
          .first = first,
          .columns = columns,
          .width = width,
          .weights = slots.per_slot("weights", args.weights, kFloatTypes),
          .row_of_slot = sort.row_of_slot,
          .groups = {.count = experts, .rows = rows, .sizes = sort.group_sizes},
          .x = {x, sort.token_of_row}};
}

void check_ids(const Check& check, const MoeCommon& args, const Context& context) {
  routing::check_below(check, "expert_ids", args.expert_ids, args.gate_up.shape[0], context);
}

constexpr std::tuple kCommonFields{
    field(Role::input, "x", &MoeCommon::x),
    field(Role::input, "gate_up", &MoeCommon::gate_up),
    field(Role::input, "down", &MoeCommon::down),
    field(Role::input, "expert_ids", &MoeCommon::expert_ids),
    field(Role::input, "weights", &MoeCommon::weights),
    field(Role::option, "activation", &MoeCommon::activation),
    field(Role::option, "implementation", &MoeCommon::implementation),
};

struct Moe : PlannedDefinition<Moe, MoeArgs> {
  static constexpr std::string_view kName = "moe";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields, std::tuple{field(Role::output, "out", &Args::out),
                                field(Role::output, "pre_activation", &Args::pre_activation),
                                field(Role::output, "expert_out", &Args::expert_out)});

  static void check_contents(const Args& args, const Context& context) {
    check_ids(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, plan);
    const Groups& groups = layer.groups;
    layer.first.output("pre_activation", args.pre_activation, layer.pre_activation_shape());
    layer.first.output("expert_out", args.expert_out, {2, {groups.rows, layer.columns}});

    const Tensor hidden = plan.scratch(groups.rows, layer.width, args.x.dtype);
    const Tensor expert_out =
        args.expert_out ? *args.expert_out : plan.scratch(groups.rows, layer.columns, args.x.dtype);
    plan.add(Multiplication::of_rows(groups, layer.x, args.gate_up,
                                     {.activation = args.activation,
                                      .gating = GateLayout::concat,
                                      .pre_activation = matrix_of(args.pre_activation),
                                      .out = matrix_of(hidden)})
                 .leaving_spare_rows(!args.pre_activation));
    plan.add(Multiplication::of_rows(groups, {hidden}, args.down, {.out = matrix_of(expert_out)})
                 .leaving_spare_rows(!args.expert_out));
    plan.add_routing(layer.combine(expert_out, layer.weights, "out", args.out));
  }
};

// As in mlp_backward, the product that carries the gradient through `down` also carries it through
// the gate, and gives the hidden layer again.
struct MoeBackward : PlannedDefinition<MoeBackward, MoeBackwardArgs> {
  static constexpr std::string_view kName = "moe_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation),
                                field(Role::input, "expert_out", &Args::expert_out)},
                     kCommonFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_gate_up", &Args::grad_gate_up),
                                field(Role::output, "grad_down", &Args::grad_down),
                                field(Role::output, "grad_weights", &Args::grad_weights)});

  static void check_contents(const Args& args, const Context& context) {
    check_ids(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, plan);
    const SlotChecker& slots = layer.slots;
    const int rows = layer.groups.rows;
    layer.first.matrices("pre_activation", args.pre_activation, layer.pre_activation_shape());
    layer.first.output("grad_gate_up", args.grad_gate_up, {3, args.gate_up.shape});
    layer.first.output("grad_down", args.grad_down, {3, args.down.shape});
    const bool multiplied = args.grad_x || args.grad_gate_up || args.grad_down;
    check.that(args.pre_activation || !multiplied, "pre_activation", "expected a tensor, got none");
    check.that(args.expert_out || !args.grad_weights, "expert_out",
               "expected it for grad_weights, got none");

    std::optional<Tensor> grad_rows;
    if (multiplied) grad_rows = plan.scratch(rows, layer.columns, args.x.dtype);
    plan.add_routing(routing::CombineBackwardProblem{
        .tokens = slots.tokens(),
        .k = slots.k(),
        .rows = rows,
        .columns = layer.columns,
        .grad_out = slots.token_rows("grad_out", args.grad_out),
        .y = slots.named_rows("expert_out", args.expert_out, rows),
        .row_of_slot = layer.row_of_slot,
        .weights = layer.weights,
        .token_of_row = layer.x.indices,
        .grad_y = slots.named_rows("expert_out", grad_rows, rows),
        .grad_weights = slots.per_slot("grad_weights", args.grad_weights, kFloatTypes)});
    if (grad_rows) add_products(args, layer, *grad_rows, plan);
  }

  // `grad_rows` holds the gradient of the experts' outputs, and later that of their inputs.
  static void add_products(const Args& args, const Layer& layer, const Tensor& grad_rows,
                           Plan& plan) {
    const Groups& groups = layer.groups;
    const Tensor grad_sums = plan.scratch(groups.rows, 2 * layer.width, args.x.dtype);
    const Tensor hidden =
        args.grad_down ? plan.scratch(groups.rows, layer.width, args.x.dtype) : Tensor();
    Multiplication through =
        Multiplication::of_rows(groups, {grad_rows}, transposed(args.down),
                                {.activation = args.activation,
                                 .gating = GateLayout::concat,
                                 .backward = true,
                                 .pre_activation = matrix_of(args.pre_activation),
                                 .out = matrix_of(grad_sums),
                                 .activated = matrix_of(hidden)});
    // If only the hidden layer is wanted, a depth of 0 leaves just the epilogue.
    if (!args.grad_x && !args.grad_gate_up) through.grouped.product.k = 0;
    plan.add(through);

    if (args.grad_down)
      plan.add(Multiplication::of_depth(groups, {grad_rows}, {hidden}, *args.grad_down));
    if (args.grad_gate_up)
      plan.add(Multiplication::of_depth(groups, {grad_sums}, layer.x, *args.grad_gate_up));
    if (args.grad_x) {
      plan.add(Multiplication::of_rows(groups, {grad_sums}, transposed(args.gate_up),
                                       {.out = matrix_of(grad_rows)})
                   .leaving_spare_rows());
      plan.add_routing(layer.combine(grad_rows, {}, "grad_x", *args.grad_x));
    }
  }
};

const Registration kForward(Contract<Moe>::describe);
const Registration kBackward(Contract<MoeBackward>::describe);

}  // namespace
}  // namespace experts

std::size_t moe_workspace_size(const MoeArgs& args) {
  return Contract<experts::Moe>::workspace_size(args);
}

void moe(const MoeArgs& args, const Context& context) {
  Contract<experts::Moe>::run(args, context);
}

std::size_t moe_backward_workspace_size(const MoeBackwardArgs& args) {
  return Contract<experts::MoeBackward>::workspace_size(args);
}

void moe_backward(const MoeBackwardArgs& args, const Context& context) {
  Contract<experts::MoeBackward>::run(args, context);
}

}  // namespace merganser
