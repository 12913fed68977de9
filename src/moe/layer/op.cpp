#include "core/row_index.h"
#include "gemm/quantized/checker.h"
#include "moe/layer/scales.h"
#include "moe/routing/checker.h"

namespace merganser {
namespace moe_layer {
namespace {

using grouped::Groups;
using grouped::Rows;
using quantized::Weight;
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

// The members of MoeCommon that hold one of its two weights.
struct WeightMembers {
  std::string_view name;
  Tensor MoeCommon::* values;
  std::optional<WeightFormat> MoeCommon::* format;
  std::optional<Tensor> MoeCommon::*scales, MoeCommon::*zeros, MoeCommon::*tensor_scale;
  std::optional<std::int64_t> MoeCommon::* padding;

  [[nodiscard]] Weight checked(const Check& check, const MoeCommon& args) const {
    const std::optional<WeightFormat>& given = args.*format;
    const std::optional<Tensor>& its_scales = args.*scales;
    if (!given && !its_scales && !(args.*zeros) && !(args.*tensor_scale)) return {args.*values};
    if (!given || !its_scales)
      check.fail(name, "expected both a format and scales for a quantised weight");
    return quantized::FormatChecker(check, *given, std::string(name) + '_')
        .weight(name,
                {args.*values, *its_scales, args.*zeros, args.*tensor_scale, *given,
                 (args.*padding).value_or(0)},
                args.x.dtype);
  }
};

constexpr WeightMembers kGateUp{"gate_up",
                                &MoeCommon::gate_up,
                                &MoeCommon::gate_up_format,
                                &MoeCommon::gate_up_scales,
                                &MoeCommon::gate_up_zeros,
                                &MoeCommon::gate_up_tensor_scale,
                                &MoeCommon::gate_up_padding};
constexpr WeightMembers kDown{"down",
                              &MoeCommon::down,
                              &MoeCommon::down_format,
                              &MoeCommon::down_scales,
                              &MoeCommon::down_zeros,
                              &MoeCommon::down_tensor_scale,
                              &MoeCommon::down_padding};

// The checked inputs, with the slots sorted by expert.
struct Layer {
  SlotChecker slots;
  matmul::ProductChecker first;  // of x and gate_up
  int columns;                   // D
  std::int64_t width;            // I
  Weight gate_up;
  Weight down;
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
  const Weight gate_up = kGateUp.checked(check, args);
  const Weight down = kDown.checked(check, args);
  Tensor multiplied = x;  // only its shape and dtype count
  if (scaled) {
    check.dtype("gate_up", args.gate_up, grouped::kScaledTypes);
    multiplied.dtype = args.gate_up.dtype;
  }
  const matmul::ProductChecker first(check, {"x", multiplied}, {"gate_up", gate_up.values, true},
                                     std::span(&multiplied.dtype, 1));
  const std::int64_t width = first.activated_columns(args.activation, true, "a gate");
  check.that(args.gate_up.shape[0] <= routing::kMaxSortedExperts, "gate_up", "expected at most ",
             routing::kMaxSortedExperts, " experts, got ", args.gate_up.shape[0]);
  const int experts = static_cast<int>(args.gate_up.shape[0]);
  check.shape("down", down.values, {experts, columns, width}, "E, D, I");
  check.dtype("down", down.values, multiplied.dtype);
  check.operand("gate_up_bias", args.gate_up_bias, {experts, 2 * width}, "E, 2I", kFloatTypes);
  check.operand("down_bias", args.down_bias, {experts, columns}, "E, D", kFloatTypes);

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
          .gate_up = gate_up,
          .down = down,
          .gate_limit =
              matmul::check_gate_limit(check, args.gate_limit, args.activation, true, "a gate"),
          .weights = slots.per_slot("weights", args.weights, kFloatTypes),
          .row_of_slot = sort.row_of_slot,
          .groups = {.count = experts, .rows = rows, .sizes = sort.group_sizes},
          .x = {.matrix = x, .indices = sort.token_of_row, .in_range = true}};
}

// An output of the forward pass, and an input of the backward one.
void add_pre_activation(const MoeCommon& args, Outputs& out) {
  out.add_if(out.wants({"x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"}),
             "pre_activation", {out.of(args.expert_ids).numel(), out.of(args.gate_up)[1]},
             args.x.dtype);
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
    field(Role::input, "gate_up_bias", &MoeCommon::gate_up_bias),
    field(Role::input, "down_bias", &MoeCommon::down_bias),
    field(Role::option, "activation", &MoeCommon::activation),
    field(Role::option, "gate_layout", &MoeCommon::gate_layout),
    field(Role::option, "gate_limit", &MoeCommon::gate_limit),
    field(Role::option, "implementation", &MoeCommon::implementation),
};

constexpr std::tuple kQuantizationFields{
    field(Role::input, "gate_up_scales", kGateUp.scales),
    field(Role::input, "gate_up_zeros", kGateUp.zeros),
    field(Role::input, "gate_up_tensor_scale", kGateUp.tensor_scale),
    field(Role::option, "gate_up_format", kGateUp.format),
    field(Role::option, "gate_up_padding", kGateUp.padding),
    field(Role::input, "down_scales", kDown.scales),
    field(Role::input, "down_zeros", kDown.zeros),
    field(Role::input, "down_tensor_scale", kDown.tensor_scale),
    field(Role::option, "down_format", kDown.format),
    field(Role::option, "down_padding", kDown.padding),
};

// The first product, which gathers its rows and applies the gate.
quantized::Multiplication gated(const MoeCommon& args, const Layer& layer, const Tensor& tokens,
                                const Tensor& hidden, const std::optional<Tensor>& pre_activation) {
  quantized::Multiplication step(layer.groups, layer.by_slot(tokens), layer.gate_up,
                                 {.affine = {.bias = grouped::bias_of(args.gate_up_bias)},
                                  .activation = args.activation,
                                  .gating = args.gate_layout,
                                  .gate_limit = layer.gate_limit,
                                  .pre_activation = matrix_of(pre_activation),
                                  .out = matrix_of(hidden)});
  step->leaving_tail_rows(!pre_activation);
  return step;
}

// A product with no activation, from scratch or inputs to scratch.
quantized::Multiplication plain(const Layer& layer, const Rows& rows, const Weight& weight,
                                const Tensor& out, const std::optional<Tensor>& bias = {}) {
  quantized::Multiplication step(
      layer.groups, rows, weight,
      {.affine = {.bias = grouped::bias_of(bias)}, .out = matrix_of(out)});
  step->leaving_tail_rows();
  return step;
}

// The whole forward pass, for a few tokens. `hidden` has a row for each slot.
FewSlots few_slots(const MoeCommon& args, const Layer& layer, const Tensor& hidden,
                   const Tensor& out) {
  const auto product = [&](const Weight& weight, const std::optional<Tensor>& bias, View<2> from,
                           View<2> to) {
    const quantized::PackedWeight stored = weight.packed.value_or(
        quantized::PackedWeight{.format = {},
                                .rows = static_cast<int>(matmul::rows_of(weight.values)),
                                .columns = static_cast<int>(matmul::columns_of(weight.values)),
                                .group_size = 0,
                                .codes = matrix_of(weight.values),
                                .scales = {},
                                .zeros = {}});
    return SlotProduct{.storage = weight.packed ? Storage::packed : Storage::plain,
                       .weight = stored,
                       .by_group_size = Divisor(stored.group_size),
                       .affine = {.row_scale = weight.tensor_scale, .bias = grouped::bias_of(bias)},
                       .in = from,
                       .out = to,
                       .experts = layer.groups.count,
                       .k = layer.slots.k(),
                       .expert_ids = layer.slots.indices()};
  };
  SlotProduct first =
      product(layer.gate_up, args.gate_up_bias, View<2>(layer.x.matrix), View<2>(hidden));
  first.gating = args.gate_layout;
  first.activation = args.activation;
  first.clamp = matmul::GateClamp(layer.gate_limit);
  SlotProduct second = product(layer.down, args.down_bias, View<2>(hidden),
                               layer.slots.matrix("out", out, layer.slots.tokens()));
  second.weights = layer.weights;
  return {layer.slots.tokens(), {first, second}};
}

struct Moe : GroupedDefinition<Moe, MoeArgs, Plan> {
  static constexpr std::string_view kName = "moe";
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, kQuantizationFields,
                     std::tuple{field(Role::output, "out", &Args::out),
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
    plan.add(plain(layer, {hidden}, layer.down, expert_out, args.down_bias));
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
    if (!args.pre_activation) plan.few_slots = few_slots(args, layer, hidden, args.out);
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
    if (args.gate_layout == GateLayout::concat && covers_blocks(args.gate_up_scale, args.gate_up))
      grouped::check_scaled_halves(check, "gate_up", layer.width);
    const WeightScales of_gate_up(check, "gate_up_scale", args.gate_up_scale, args.gate_up,
                                  "E, 2I / 128, D / 128", plan);
    const WeightScales of_down(check, "down_scale", args.down_scale, args.down,
                               "E, D / 128, I / 128", plan);
    layer.first.extent("gate_up", "the count of slots times I / 128",
                       rows * grouped::blocks_in(layer.width));

    const Quantized hidden(rows, layer.width, plan);
    const std::size_t mark = plan.mark();
    const Quantized x(layer.slots.tokens(), layer.columns, plan);
    const Tensor wide_hidden = plan.scratch(rows, layer.width, args.x.dtype);
    plan.add(x.from(check, layer.x.matrix));
    plan.add(of_gate_up.applied_to(gated(args, layer, x.values, wide_hidden, {}), x.scales));
    plan.add(hidden.from(check, wide_hidden));
    auto& [first, second] =
        plan.few_slots.emplace(few_slots(args, layer, wide_hidden, args.out)).products;
    of_gate_up.apply_to(first);
    of_down.apply_to(second);
    plan.release(mark);

    const Tensor expert_out = plan.scratch(rows, layer.columns, args.x.dtype);
    plan.add(of_down.applied_to(
        plain(layer, {hidden.values}, layer.down, expert_out, args.down_bias), hidden.scales));
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
  }
};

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
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "pre_activation", &Args::pre_activation)},
                     kCommonFields, kQuantizationFields,
                     std::tuple{field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_gate_up", &Args::grad_gate_up),
                                field(Role::output, "grad_down", &Args::grad_down),
                                field(Role::output, "grad_weights", &Args::grad_weights),
                                field(Role::output, "grad_gate_up_bias", &Args::grad_gate_up_bias),
                                field(Role::output, "grad_down_bias", &Args::grad_down_bias)});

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
    if (args.grad_down_bias) add_gradient_of_down_bias(layer, grad_out, *args.grad_down_bias, plan);

    const Tensor grad_acc =
        needs_grad_acc(args) ? plan.scratch(groups.rows, 2 * layer.width, args.x.dtype) : Tensor();
    const View<1> grad_weights = layer.slots.flat("grad_weights", args.grad_weights);
    if (args.grad_weights && args.down_bias) {
      // A weight's gradient has a term from the product and one from the bias.
      const View<2> terms(plan.scratch(2, groups.rows, DType::float32));
      add_through_down(args, layer, grad_out, grad_acc, row_of(terms, 0), plan);
      add_dots_with_bias(check, layer, grad_out, *args.down_bias, row_of(terms, 1), plan);
      plan.add(Summation{{{.count = 1, .rows = 2}, groups.rows, terms, as_row(grad_weights)}});
    } else {
      add_through_down(args, layer, grad_out, grad_acc, grad_weights, plan);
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
    const bool needs_g = needs_grad_acc(args) || args.grad_weights;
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

MERGANSER_OPERATOR_WITH_WORKSPACE(moe, moe_layer::Moe);
MERGANSER_OPERATOR_WITH_WORKSPACE(moe_scaled, moe_layer::MoeScaled);
MERGANSER_OPERATOR_WITH_WORKSPACE(moe_backward, moe_layer::MoeBackward);

}  // namespace merganser
