#include "moe/layer/layer.h"
#include "moe/layer/scales.h"

namespace merganser {
namespace moe_layer {
namespace {

constexpr std::tuple kTilingFields{
    field(Role::option, "tiling", &MoeCommon::tiling),
    field(Role::option, "down_tiling", &MoeCommon::down_tiling),
};

// The first product, which gathers its rows and applies the gate.
quantized::Multiplication gated(const Check& check, const MoeCommon& args, const Layer& layer,
                                const Tensor& tokens, const Tensor& hidden,
                                const std::optional<Tensor>& pre_activation) {
  quantized::Multiplication step(layer.groups, layer.by_slot(tokens), layer.gate_up,
                                 {.affine = {.bias = grouped::bias_of(args.gate_up_bias)},
                                  .activation = args.activation,
                                  .gating = args.gate_layout,
                                  .gate_limit = layer.gate_limit,
                                  .pre_activation = matrix_of(pre_activation),
                                  .out = matrix_of(hidden)});
  step.invariant(args.batch_invariant)
      ->leaving_tail_rows(!pre_activation)
      .tiled(check, args.tiling);
  return step;
}

// The second product.
quantized::Multiplication down(const Check& check, const MoeCommon& args, const Layer& layer,
                               const Tensor& hidden, const Tensor& out) {
  quantized::Multiplication step = plain(layer, {hidden}, layer.down, out, args.down_bias);
  step.invariant(args.batch_invariant)->tiled(check, args.down_tiling, "down_tiling");
  return step;
}

// The whole forward pass, for a few tokens and unless the caller chose tiles or batch_invariant.
// `hidden` has a row for each slot.
std::optional<FewSlots> few_slots(const MoeCommon& args, const Layer& layer, const Tensor& hidden,
                                  const Tensor& out) {
  using matmul::gemv::Gemv;
  using matmul::gemv::Storage;
  if (args.tiling || args.down_tiling || args.batch_invariant || layer.routed.k() == 0) return {};
  const auto product = [&](const Weight& weight, const std::optional<Tensor>& bias, View<2> from,
                           View<2> to) {
    const quantized::PackedWeight unpacked{
        .format = {},
        .rows = static_cast<int>(matmul::rows_of(weight.values)),
        .columns = static_cast<int>(matmul::columns_of(weight.values)),
        .group_size = 0,
        .codes = matrix_of(weight.values),
        .scales = {},
        .zeros = {}};
    return Gemv{.storage = weight.packed ? Storage::packed : Storage::plain,
                .weight = weight.packed.value_or(unpacked),
                .in = from,
                .affine = {.column_scale = weight.tensor_scale, .bias = grouped::bias_of(bias)},
                .out = to,
                .slots = layer.groups.rows,
                .experts = layer.groups.count,
                .shared = layer.slots.k() - layer.routed.k(),
                .expert_ids = layer.routed.indices()};
  };
  Gemv first = product(layer.gate_up, args.gate_up_bias, View<2>(layer.x.matrix), View<2>(hidden));
  first.repeats = layer.slots.k();
  first.gating = args.gate_layout;
  first.activation = args.activation;
  first.clamp = matmul::GateClamp(layer.gate_limit);
  Gemv second = product(layer.down, args.down_bias, View<2>(hidden),
                        layer.slots.matrix("out", out, layer.slots.tokens()));
  second.terms = layer.slots.k();
  second.weights = layer.routed.flat("weights", args.weights);
  second.shared_weights = layer.routed.flat("shared_weights", args.shared_weights);
  second.follows_gemv = true;
  return FewSlots{first, second};
}

struct Moe : GroupedDefinition<Moe, MoeArgs, Plan> {
  static constexpr std::string_view kName = "moe";
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, kQuantizationFields, kTilingFields,
                     std::tuple{field(Role::option, "precision", &Args::precision),
                                field(Role::output, "out", &Args::out),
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
    const auto add = [&](quantized::Multiplication step, std::string_view weight) {
      const std::size_t mark = plan.mark();
      step.round_to(check, weight, args.precision, plan);
      plan.add(step);
      plan.release(mark);
    };
    quantized::Multiplication first =
        gated(check, args, layer, layer.x.matrix, hidden, args.pre_activation);
    if (args.precision) first->leaving_tail_rows(false);  // Every row is rounded.
    add(first, "gate_up");
    add(down(check, args, layer, hidden, expert_out), "down");
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
    if (!args.pre_activation && !args.precision)
      plan.few_slots = few_slots(args, layer, hidden, args.out);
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
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields,
                     std::tuple{field(Role::input, "gate_up_scale", &Args::gate_up_scale),
                                field(Role::input, "down_scale", &Args::down_scale),
                                field(Role::output, "out", &Args::out)},
                     kTilingFields);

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
    plan.add(of_gate_up.applied_to(gated(check, args, layer, x.values, wide_hidden, {}), x.scales));
    plan.add(hidden.from(check, wide_hidden));
    plan.few_slots = few_slots(args, layer, wide_hidden, args.out);
    if (plan.few_slots) {
      of_gate_up.apply_to(plan.few_slots->gate_up);
      of_down.apply_to(plan.few_slots->down);
    }
    plan.release(mark);

    const Tensor expert_out = plan.scratch(rows, layer.columns, args.x.dtype);
    plan.add(
        of_down.applied_to(down(check, args, layer, hidden.values, expert_out), hidden.scales));
    plan.add(Routing{layer.combine(expert_out, layer.weights, "out", args.out)});
  }
};

}  // namespace
}  // namespace moe_layer

MERGANSER_OPERATOR_WITH_WORKSPACE(moe, moe_layer::Moe);
MERGANSER_OPERATOR_WITH_WORKSPACE(moe_scaled, moe_layer::MoeScaled);

}  // namespace merganser
