#include "moe/layer/layer.h"

#include "core/row_index.h"

namespace merganser::moe_layer {
namespace {

struct Slots {
  SlotChecker checker;
  View<1> weights;
};

Slots with_shared_slots(const Check& check, const MoeCommon& args, const SlotChecker& routed,
                        int experts, Plan& plan) {
  const View<1> weights = routed.per_slot("weights", args.weights, kFloatTypes);
  if (!args.shared_weights) return {routed, weights};
  const Tensor& given = *args.shared_weights;
  check.rank("shared_weights", given, args.expert_ids.rank, "..., S");
  const std::int64_t shared = matmul::columns_of(given);
  Tensor like = args.expert_ids;
  like.shape[like.rank - 1] = shared;
  check.shape("shared_weights", given, matmul::shape_of(like), "..., S");
  check.dtype("shared_weights", given, kFloatTypes);
  check.that(shared <= experts, "shared_weights", "expected at most E = ", experts,
             " shared experts, got ", shared);
  const Tensor all_ids = for_all_slots(args.expert_ids, shared, DType::int32, plan);
  const Tensor all_weights = for_all_slots(args.expert_ids, shared, DType::float32, plan);
  SlotChecker all(check, "expert_ids", all_ids, SlotChecker::Slots::last_axis);
  all.columns("x", args.x);
  plan.add(SharedSlots{.tokens = routed.tokens(),
                       .routed = routed.k(),
                       .shared = static_cast<int>(shared),
                       .of_routed = by_token(check, "weights", args.weights),
                       .of_shared = by_token(check, "shared_weights", given),
                       .of_all = by_token(check, "workspace", all_weights),
                       .experts = experts,
                       .expert_ids = routed.indices(),
                       .all_ids = static_cast<std::int32_t*>(all_ids.data)});
  return {all, all.flat("workspace", all_weights)};
}

}  // namespace

Weight WeightMembers::checked(const Check& check, const MoeCommon& args) const {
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

Layer check_and_sort(const Check& check, const MoeCommon& args, bool scaled, Plan& plan) {
  SlotChecker routed(check, "expert_ids", args.expert_ids, SlotChecker::Slots::last_axis);
  const int columns = routed.columns("x", args.x);
  const Tensor x = token_matrix(routed, "x", args.x);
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
  if (args.batch_invariant) plan.add(InvariantRows("x", x));

  const auto [slots, weights] = with_shared_slots(check, args, routed, experts, plan);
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
  return {.routed = routed,
          .slots = slots,
          .first = first,
          .columns = columns,
          .width = width,
          .gate_up = gate_up,
          .down = down,
          .gate_limit =
              matmul::check_gate_limit(check, args.gate_limit, args.activation, true, "a gate"),
          .weights = weights,
          .row_of_slot = sort.row_of_slot,
          .groups = {.count = experts, .rows = rows, .sizes = sort.group_sizes},
          .x = {.matrix = x, .indices = sort.token_of_row, .in_range = true}};
}

void add_pre_activation(const MoeCommon& args, Outputs& out) {
  Size slots = out.of(args.expert_ids).numel();
  if (args.shared_weights) slots = slots + out.of(*args.shared_weights).numel();
  out.add_if(
      out.wants({"x", "gate_up", "down", "weights", "gate_up_bias", "down_bias", "shared_weights"}),
      "pre_activation", {slots, out.of(args.gate_up)[1]}, args.x.dtype);
}

void check_ids(const Check& check, const MoeCommon& args, const Context& context) {
  check_below(check, "expert_ids", args.expert_ids, args.gate_up.shape[0], context);
}

quantized::Multiplication plain(const Layer& layer, const Rows& rows, const Weight& weight,
                                const Tensor& out, const std::optional<Tensor>& bias) {
  quantized::Multiplication step(
      layer.groups, rows, weight,
      {.affine = {.bias = grouped::bias_of(bias)}, .out = matrix_of(out)});
  step->leaving_tail_rows();
  return step;
}

Tensor token_matrix(const SlotChecker& slots, std::string_view name, const Tensor& tensor) {
  const View<2> rows = slots.token_rows(name, tensor);
  return {rows.data,
          rows.dtype,
          {},
          {slots.tokens(), matmul::columns_of(tensor)},
          {rows.stride[0], rows.stride[1]}};
}

matmul::Matrix by_token(const Check& check, std::string_view name,
                        const std::optional<Tensor>& tensor) {
  matmul::Matrix matrix = matrix_of(tensor);
  matrix.stride[grouped::kGroupAxis] = 0;
  if (tensor)
    matrix.stride[matmul::kRowAxis] = check.merged_stride(name, *tensor, tensor->rank - 1);
  return matrix;
}

Tensor for_all_slots(const Tensor& expert_ids, std::int64_t shared, DType dtype, Plan& plan) {
  Tensor like = expert_ids;
  like.shape[like.rank - 1] += shared;
  return {plan.scratch(like.numel(), dtype).data, dtype, {}, matmul::shape_of(like)};
}

}  // namespace merganser::moe_layer
