// grouped_gemm, grouped_gemm_scaled and grouped_outer. Their gradients are in moe/layer.
#include "gemm/grouped/checker.h"

namespace merganser {
namespace matmul::grouped {
namespace {

using Plan = StepPlan<Multiplication, InvariantRows>;

void add_out(const GroupedGemmCommon& args, Outputs& out, DType usual) {
  const Sizes z = product_sizes(args, out);
  out.add("out", args.gate_layout ? z.with_last(z[1] / 2) : z, out.any_float(usual, "out_dtype"));
}

Multiplication forward(const GroupedGemmCommon& args, const Layer& layer, const Tensor& out,
                       const std::optional<Tensor>& pre_activation) {
  return Multiplication::ragged_m(layer.groups, layer.rows, layer.product.b(),
                                  layer.fusion(args.bias, out, pre_activation));
}

struct GroupedGemm : GroupedDefinition<GroupedGemm, GroupedGemmArgs, Plan> {
  static constexpr std::string_view kName = "grouped_gemm";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields, std::tuple{field(Role::option, "tiling", &Args::tiling),
                                field(Role::output, "out", &Args::out),
                                field(Role::output, "pre_activation", &Args::pre_activation)});

  static constexpr auto check_contents = check_sizes_and_indices;

  static void outputs(const Args& args, Outputs& out) {
    const bool saves = is_activated(args.activation, args.gate_layout.has_value()) &&
                       out.wants({"x", "weight", "bias"});
    add_out(args, out, args.x.dtype);
    out.add_if(saves, "pre_activation", product_sizes(args, out), out.any_float(args.x.dtype));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const Layer layer = check_layer(check, args);
    if (args.batch_invariant) plan.add(InvariantRows("x", args.x));
    plan.add(forward(args, layer, args.out, args.pre_activation).tiled(check, args.tiling));
  }
};

struct GroupedGemmScaled : GroupedDefinition<GroupedGemmScaled, GroupedGemmScaledArgs, Plan> {
  static constexpr std::string_view kName = "grouped_gemm_scaled";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields,
      std::tuple{field(Role::input, "x_scale", &Args::x_scale),
                 field(Role::input, "weight_scale", &Args::weight_scale),
                 field(Role::option, "transpose_weight_scale", &Args::transpose_weight_scale),
                 field(Role::option, "tiling", &Args::tiling),
                 field(Role::output, "out", &Args::out)});

  static constexpr auto check_contents = check_sizes_and_indices;

  static void outputs(const Args& args, Outputs& out) { add_out(args, out, DType::bfloat16); }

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
    if (args.batch_invariant) plan.add(InvariantRows("x", args.x));
    plan.add(forward(args, layer, args.out, {})
                 .scaled(args.x_scale, transposed(args.weight_scale, !n_first))
                 .tiled(check, args.tiling));
  }
};

struct GroupedOuter : GroupedDefinition<GroupedOuter, GroupedOuterArgs, Plan> {
  static constexpr std::string_view kName = "grouped_outer";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "y", &Args::y),
      field(Role::input, "group_sizes", &Args::group_sizes),
      field(Role::input, "row_indices", &Args::row_indices),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };

  static constexpr auto check_contents = check_sizes_and_indices;

  static void outputs(const Args& args, Outputs& out) {
    out.add("out", {out.of(args.group_sizes)[0], out.of(args.x)[1], out.of(args.y)[1]},
            out.any_float(args.x.dtype, "out_dtype"));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const auto [groups, rows] = check_grouped_rows(check, args);
    check.rank("y", args.y, 2, "M, N");
    check.shape("y", args.y, {groups.rows, args.y.shape[1]}, "M, N");
    Tensor gathered = args.x;  // only its shape counts
    gathered.shape[0] = groups.rows;
    const ProductChecker product(check, {"x", gathered, true}, {"y", args.y});
    product.distinct("out", args.out);
    plan.add(Multiplication::ragged_k(groups, rows, {args.y}, args.out).tiled(check, args.tiling));
  }
};

}  // namespace
}  // namespace matmul::grouped

MERGANSER_OPERATOR_WITH_WORKSPACE(grouped_gemm, matmul::grouped::GroupedGemm);
MERGANSER_OPERATOR_WITH_WORKSPACE(grouped_gemm_scaled, matmul::grouped::GroupedGemmScaled);
MERGANSER_OPERATOR_WITH_WORKSPACE(grouped_outer, matmul::grouped::GroupedOuter);

}  // namespace merganser
