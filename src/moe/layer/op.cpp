#include "core/row_index.h"
#include "moe/layer/plan.h"
#include "moe/routing/checker.h"

namespace merganser {
namespace moe_layer {
namespace {

using grouped::Groups;
using grouped::Rows;
using routing::SlotChecker;

// [..., D] as a matrix.
Tensor token_matrix(const SlotChecker& slots, std::string_view name, const Tensor& tensor) {
  const View<2> rows = slots.token_rows(name, tensor);
  return {rows.data,
          rows.dtype,
          {},
          {slots.tokens(), matmul::columns_of(tensor)},
          {rows.stride[0], rows.stride[1]}};
}

// The checked inputs, with the slots sorted by expert.
struct Layer {
  SlotChecker slots;
  matmul::ProductChecker first;  // of x and gate_up
  int columns;                   // D
  std::int64_t width;            // I
  float gate_limit;
  View<1> weights;
  View<1> row_of_slot;
  Groups groups;
  Rows x;  // its indices are token_of_row

  // Of a tensor with a row for each token, that of each sorted slot.
  [[nodiscard]] Rows by_slot(const Tensor& tokens) const {
    return {.matrix = tokens, .indices = x.indices, .in_range = true};
  }

  // Adds up the rows of each token's slots.
  [[nodiscard]] routing::CombineProblem combine(const Tensor& rows, const View<1>& factors,
                                                std::string_view name, const Tensor& out) const {
    return {.tokens = slots.tokens(),
            .k = slots.k(),
            .rows = groups.rows,
            .columns = columns,
            .y = slots.named_rows("expert_ids", rows, groups.rows),
            .row_of_slot = row_of_slot,
            .weights = factors,
            .out = slots.matrix(name, out, slots.tokens())};
  }
};

// The backward pass sorts again, so that a caller has no maps to keep.
Layer check_and_sort(const Check& check, const MoeCommon& args, bool scaled, Plan& plan) {
  SlotChecker slots(check, "expert_ids", args.expert_ids, SlotChecker::Slots::last_axis);
  const int columns = slots.columns("x", args.x);
  const Tensor x = token_matrix(slots, "x", args.x);
  check.rank("gate_up", args.gate_up, 3, "E, 2I, D");
  Tensor multiplied = x;  // only its shape and dtype count
  if (scaled) {
    check.dtype("gate_up", args.gate_up, grouped::kScaledTypes);
    multiplied.dtype = args.gate_up.dtype;
  }
  const matmul::ProductChecker first(check, {"x", multiplied}, {"gate_up", args.gate_up, true},
                                     std::span(&multiplied.dtype, 1));
  const std::int64_t width = first.activated_columns(args.activation, true, "a gate");
  check.that(args.gate_up.shape[0] <= routing::kMaxSortedExperts, "gate_up", "expected at most ",
             routing::kMaxSortedExperts, " experts, got ", args.gate_up.shape[0]);
  const int experts = static_cast<int>(args.gate_up.shape[0]);
  check.shape("down", args.down, {experts, columns, width}, "E, D, I");
  check.dtype("down", args.down, multiplied.dtype);

  const int rows = slots.tokens() * slots.k();
  const routing::ExpertSortProblem sort{
      .tokens = slots.tokens(),
      .k = slots.k(),
      .experts = experts,
      .expert_ids = slots.indices(),
      .token_of_row = View<1>(plan.scratch(rows, DType::int32)),
      .row_of_slot = View<1>(plan.scratch(rows, DType::int32)),
      .group_sizes = View<1>(plan.scratch(experts, DType::int32))};
  plan.add(Routing{sort});
  return {.slots = slots,
          .first = first,
          .columns = columns,
          .width = width,
          .gate_limit =
              matmul::check_gate_limit(check, args.gate_limit, args.activation, true, "a gate"),
          .weights = slots.per_slot("weights", args.weights, kFloatTypes),
          .row_of_slot = sort.row_of_slot,
          .groups = {.count = experts, .rows = rows, .sizes = sort.group_sizes},
          .x = {.matrix = x, .indices = sort.token_of_row, .in_range = true}};
}

// An output of the forward pass, and an input of the backward one.
void add_pre_activation(const MoeCommon& args, Outputs& out) {
  out.add_if(out.wants({"x", "gate_up", "down", "weights"}), "pre_activation",
             {out.of(args.expert_ids).numel(), out.of(args.gate_up)[1]}, args.x.dtype);
}

void check_ids(const Check& check, const MoeCommon& args, const Context& context) {
  check_below(check, "expert_ids", args.expert_ids, args.gate_up.shape[0], context);
}

constexpr std::tuple kCommonFields{
    field(Role::input, "x", &MoeCommon::x),
    field(Role::input, "gate_up", &MoeCommon::gate_up),
    field(Role::input, "down", &MoeCommon::down),
    field(Role::input, "expert_ids", &MoeCommon::expert_ids),
    field(Role::input, "weights", &MoeCommon::weights),
    field(Role::option, "activation", &MoeCommon::activation),
    field(Role::option, "gate_limit", &MoeCommon::gate_limit),
    field(Role::option, "implementation", &MoeCommon::implementation),
};

// The first product, which gathers its rows and applies the gate.
Multiplication gated(const MoeCommon& args, const Layer& layer, const Tensor& tokens,
                     const Tensor& hidden, const std::optional<Tensor>& pre_activation) {
  return Multiplication::ragged_m(layer.groups, layer.by_slot(tokens), args.gate_up,
                                  {.activation = args.activation,
                                   .gating = GateLayout::concat,
                                   .gate_limit = layer.gate_limit,
                                   .pre_activation = matrix_of(pre_activation),
                                   .out = matrix_of(hidden)})
      .leaving_tail_rows(!pre_activation);
}

// A product with no epilogue, from scratch or inputs to scratch.
Multiplication plain(const Layer& layer, const Rows& rows, const Tensor& weight,
                     const Tensor& out) {
  return Multiplication::ragged_m(layer.groups, rows, weight, {.out = matrix_of(out)})
      .leaving_tail_rows();
}

struct Moe : GroupedDefinition<Moe, MoeArgs, Plan> {
  static constexpr std::string_view kName = "moe";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields, std::tuple{field(Role::output, "out", &Args::out),
                                field(Role::output, "pre_activation", &Args::pre_activation)});

  static constexpr auto check_contents = check_ids;

  static void outputs(const Args& args, Outputs& out) {
    out.like("out", args.x);
    add_pre_activation(args, out);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, /*scaled=*/false, plan);
    layer.first.distinct("pre_activation", args.pre_activation);
    const Tensor hidden = plan.scratch(layer.groups.rows, layer.width, args.x.dtype);
    const Tensor expert_out = plan.scratch(layer.groups.rows, layer.columns, args.x.dtype);
    plan.add(gated(args, layer, layer.x.matrix, hidden, args.pre_activation));
    plan.add(plain(layer, {hidden}, args.down, expert_out));
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
  }
};

// A matrix of float8 in the workspace. The scales that a tile takes in one K tile are neighbours.
struct Quantized {
  Tensor values;
  Tensor scales;

  Quantized(std::int64_t rows, std::int64_t columns, Plan& plan)
      : values(plan.scratch(rows, columns, DType::float8_e4m3fn)),
        scales(transposed(plan.scratch(grouped::blocks_in(columns), rows, DType::float32))) {}

  [[nodiscard]] Quantization from(const Check& check, const Tensor& matrix) const {
    return {{.granularity = Granularity::group,
             .batches = 1,
             .rows = static_cast<int>(matrix.shape[0]),
             .columns = static_cast<int>(matrix.shape[1]),
             .x = matmul::as_rows(check, "x", matrix),
             .values = matmul::as_rows(check, "workspace", values),
             .scales = matmul::as_rows(check, "workspace", scales)}};
  }
};

struct MoeScaled : GroupedDefinition<MoeScaled, MoeScaledArgs, Plan> {
  static constexpr std::string_view kName = "moe_scaled";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields, std::tuple{field(Role::input, "gate_up_scale", &Args::gate_up_scale),
                                field(Role::input, "down_scale", &Args::down_scale),
                                field(Role::output, "out", &Args::out)});

  static constexpr auto check_contents = check_ids;

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, /*scaled=*/true, plan);
    const int rows = layer.groups.rows;
    grouped::check_scaled_halves(check, "gate_up", layer.width);
    grouped::check_block_scales(check, "gate_up_scale", args.gate_up_scale, args.gate_up,
                                "E, 2I / 128, D / 128");
    grouped::check_block_scales(check, "down_scale", args.down_scale, args.down,
                                "E, D / 128, I / 128");
    layer.first.extent("gate_up", "the count of slots times I / 128",
                       rows * grouped::blocks_in(layer.width));

    const Quantized hidden(rows, layer.width, plan);
    const std::size_t mark = plan.mark();
    const Quantized x(layer.slots.tokens(), layer.columns, plan);
    const Tensor wide_hidden = plan.scratch(rows, layer.width, args.x.dtype);
    plan.add(x.from(check, layer.x.matrix));
    plan.add(gated(args, layer, x.values, wide_hidden, {}).scaled(x.scales, args.gate_up_scale));
    plan.add(hidden.from(check, wide_hidden));
    plan.release(mark);

    const Tensor expert_out = plan.scratch(rows, layer.columns, args.x.dtype);
    plan.add(plain(layer, {hidden.values}, args.down, expert_out)
                 .scaled(hidden.scales, args.down_scale));
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
  }
};

// GateGradient has the maths.
struct MoeBackward : GroupedDefinition<MoeBackward, MoeBackwardArgs, Plan> {
  static constexpr std::string_view kName = "moe_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation)},
                     kCommonFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_gate_up", &Args::grad_gate_up),
                                field(Role::output, "grad_down", &Args::grad_down),
                                field(Role::output, "grad_weights", &Args::grad_weights)});

  static constexpr auto check_contents = check_ids;

  static void outputs(const Args& args, Outputs& out) {
    const auto gradient = [&](std::string_view name, std::string_view of, const Tensor& input) {
      out.add_if(out.wants({of}), name, out.of(input), out.any_float(input.dtype));
    };
    add_pre_activation(args, out);
    out.add_if(out.wants({"x"}), "grad_x", out.of(args.x), args.x.dtype);
    gradient("grad_gate_up", "gate_up", args.gate_up);
    gradient("grad_down", "down", args.down);
    gradient("grad_weights", "weights", args.weights);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_and_sort(check, args, /*scaled=*/false, plan);
    const Groups& groups = layer.groups;
    layer.first.distinct("pre_activation", args.pre_activation);
    layer.first.distinct("grad_gate_up", args.grad_gate_up);
    layer.first.distinct("grad_down", args.grad_down);

    const Tensor grad_acc = args.grad_x || args.grad_gate_up
                                ? plan.scratch(groups.rows, 2 * layer.width, args.x.dtype)
                                : Tensor();
    add_through_down(args, layer, grad_acc, plan);
    if (args.grad_gate_up)
      plan.add(Multiplication::ragged_k(groups, {grad_acc}, layer.x, *args.grad_gate_up));
    if (args.grad_x) {
      const Tensor grad_rows = plan.scratch(groups.rows, layer.columns, args.x.dtype);
      plan.add(plain(layer, {grad_acc}, transposed(args.gate_up), grad_rows));
      plan.add(Routing{layer.combine(grad_rows, {}, "grad_x", *args.grad_x)});
    }
  }

  // Gives whichever are wanted of grad_acc, grad_weights and grad_down.
  static void add_through_down(const Args& args, const Layer& layer, const Tensor& grad_acc,
                               Plan& plan) {
    const Rows grad_out = layer.by_slot(token_matrix(layer.slots, "grad_out", args.grad_out));
    const std::size_t mark = plan.mark();
    // It holds g, and then the weighted hidden layer.
    const Tensor hidden = plan.scratch(layer.groups.rows, layer.width, args.x.dtype);
    const bool needs_g = args.grad_x || args.grad_gate_up || args.grad_weights;
    if (needs_g) plan.add(plain(layer, grad_out, transposed(args.down), hidden));

    const auto [gate, up] = gates_and_ups(args.pre_activation, GateLayout::concat);
    const auto [grad_gate, grad_up] = gates_and_ups(grad_acc, GateLayout::concat);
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
                          .grad_weights = layer.slots.flat("grad_weights", args.grad_weights)});
    if (args.grad_down)
      plan.add(Multiplication::ragged_k(layer.groups, grad_out, {hidden}, *args.grad_down));
    plan.release(mark);
  }
};

}  // namespace
}  // namespace moe_layer

MERGANSER_OPERATOR_WITH_WORKSPACE(moe, moe_layer::Moe);
MERGANSER_OPERATOR_WITH_WORKSPACE(moe_scaled, moe_layer::MoeScaled);
MERGANSER_OPERATOR_WITH_WORKSPACE(moe_backward, moe_layer::MoeBackward);

}  // namespace merganser
