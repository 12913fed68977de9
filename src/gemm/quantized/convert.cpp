// pack_weight, quantize_weight and dequantize_weight.
#include "gemm/grouped/checker.h"
#include "gemm/quantized/checker.h"
#include "gemm/quantized/sweep.h"

namespace merganser {
namespace matmul::quantized {
namespace {

using Plan = StepPlan<Sweep>;

template <typename Definition, typename Arguments>
struct Conversion {
  using Args = Arguments;
  using Problem = PlannedProblem<Plan>;

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a thread for each scale or run of codes", nullptr,
       MERGANSER_IF_SM80((run<Tier::sm80, Problem>))},
      {"cpu", Tier::cpu, "a row at a time", nullptr, run<Tier::cpu, Problem>},
  });

  static Problem check(const Check& check, const Args& args) {
    return Problem::of<Definition>(check, args);
  }

 private:
  friend Definition;
  Conversion() = default;
};

std::int64_t matrices_in(Tensor stack) {
  stack.rank -= 2;
  return stack.numel();
}

Sweep over(const Tensor& stack, const auto& body) {
  return {matrices_in(stack), static_cast<int>(rows_of(stack)), static_cast<int>(columns_of(stack)),
          body};
}

Sweep over_pieces(const Tensor& codes, const auto& body) {
  Sweep sweep = over(codes, body);
  sweep.columns = ceil_div(body.to.columns, kRowCodes);
  return sweep;
}

Sizes code_sizes(const Sizes& stack, const Size& columns, WeightFormat format) {
  return stack.with_last(columns.blocks_of(kRowCodes) * (kRowCodes * bits_of(format) / 8));
}

std::int64_t padding_of(const Tensor& values) { return -columns_of(values) & (kRowCodes - 1); }

struct PackWeight : Conversion<PackWeight, PackWeightArgs> {
  static constexpr std::string_view kName = "pack_weight";
  static constexpr std::tuple kFields{
      field(Role::input, "codes", &Args::codes),
      field(Role::input, "scales", &Args::scales),
      field(Role::input, "zeros", &Args::zeros),
      field(Role::input, "tensor_scale", &Args::tensor_scale),
      field(Role::option, "format", &Args::format),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "packed_codes", &Args::packed_codes),
      field(Role::output, "packed_scales", &Args::packed_scales),
      field(Role::output, "packed_zeros", &Args::packed_zeros),
  };

  static void outputs(const Args& args, Outputs& out) {
    const Sizes codes = out.of(args.codes);
    const Sizes scales = out.of(args.scales);
    const Sizes by_groups = scales.leading(2, {scales[-1], scales[-2]});
    out.add("packed_codes", code_sizes(codes, codes[-1] * (8 / bits_of(args.format)), args.format),
            DType::uint8);
    out.add("packed_scales", by_groups, args.scales.dtype);
    if (args.zeros) out.add("packed_zeros", by_groups, DType::uint8);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const FormatChecker format(check, args.format);
    const bool has_nibbles = bits_of(args.format) == 4;
    if (args.codes.rank < 2)
      check.rank("codes", args.codes, 2, has_nibbles ? "..., N, K / 2" : "..., N, K");
    const DType of_bytes = args.format == WeightFormat::int8 ? DType::int8 : DType::float8_e4m3fn;
    format.dtype("codes", args.codes, std::array{has_nibbles ? DType::uint8 : of_bytes});
    Tensor values = args.codes;
    values.shape[values.rank - 1] *= has_nibbles ? 2 : 1;
    grouped::check_extents(check, "codes", values);
    format.scales(values, args.scales, args.zeros, /*packed=*/false);
    std::ignore = format.tensor_scale(values, args.tensor_scale);

    const QuantizedWeight packed{.codes = args.packed_codes,
                                 .scales = args.packed_scales,
                                 .zeros = args.packed_zeros,
                                 .format = args.format,
                                 .padding = padding_of(values)};
    const PackedWeight to =
        FormatChecker(check, args.format, "packed_").packed("packed_codes", packed);
    plan.add(over_pieces(packed.codes, PackCodes{stack_of(check, "codes", args.codes), to}));
    plan.add(over(packed.scales, PackScales{stack_of(check, "scales", args.scales),
                                            stack_of(check, "zeros", args.zeros), to}));
  }
};

struct QuantizeWeight : Conversion<QuantizeWeight, QuantizeWeightArgs> {
  static constexpr std::string_view kName = "quantize_weight";
  static constexpr std::tuple kFields{
      field(Role::input, "weight", &Args::weight),
      field(Role::option, "format", &Args::format),
      field(Role::option, "groups", &Args::groups),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "codes", &Args::codes),
      field(Role::output, "scales", &Args::scales),
      field(Role::output, "tensor_scale", &Args::tensor_scale),
  };

  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }

  static DType scale_type(const Args& args) {
    if (args.format == WeightFormat::int4) return args.weight.dtype;
    if (args.format == WeightFormat::mxfp4) return DType::uint8;
    return args.format == WeightFormat::nvfp4 ? DType::float8_e4m3fn : DType::float32;
  }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes weight = out.of(args.weight);
    out.add("codes", code_sizes(weight, weight[-1], args.format), DType::uint8);
    out.add("scales", weight.leading(2, {out.of(args.groups), weight[-2]}), scale_type(args));
    if (args.format == WeightFormat::nvfp4)
      out.add("tensor_scale", weight.leading(2), DType::float32);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const FormatChecker format(check, args.format);
    if (args.weight.rank < 2) check.rank("weight", args.weight, 2, "..., N, K");
    check.dtype("weight", args.weight, kFloatTypes);
    grouped::check_extents(check, "weight", args.weight);
    check.that(args.format != WeightFormat::int4 || columns_of(args.weight) % 2 == 0, "weight",
               "expected an even K for int4, got ", columns_of(args.weight));
    std::ignore = format.group_size("weight", columns_of(args.weight), args.groups);
    const PackedWeight to = format.packed("codes", {.codes = args.codes,
                                                    .scales = args.scales,
                                                    .format = args.format,
                                                    .padding = padding_of(args.weight)});
    const Matrix weight = stack_of(check, "weight", args.weight);
    const Matrix tensor_scale = format.tensor_scale(args.weight, args.tensor_scale);

    if (args.tensor_scale) {
      const std::int64_t matrices = matrices_in(args.weight);
      const Matrix of_rows = grouped::matrix_of(
          plan.scratch(std::array<std::int64_t, 3>{matrices, 1, to.rows}, DType::float32));
      plan.add(Sweep{matrices, 1, to.rows, ReduceRows{weight, to.columns, 1, of_rows}});
      plan.add(Sweep{matrices, 1, 1,
                     ReduceRows{of_rows, to.rows, kLargestE2m1 * kLargestE4m3, tensor_scale}});
    }
    plan.add(over(args.scales, ChooseScales{weight, tensor_scale, to}));
    plan.add(over_pieces(args.codes, RoundCodes{weight, tensor_scale, to}));
  }
};

struct DequantizeWeight : Conversion<DequantizeWeight, DequantizeWeightArgs> {
  static constexpr std::string_view kName = "dequantize_weight";
  static constexpr auto kFields = std::tuple_cat(
      kWeightFields, std::tuple{field(Role::option, "implementation", &Args::implementation),
                                field(Role::output, "out", &Args::out)});

  static void outputs(const Args& args, Outputs& out) {
    out.add("out", weight_sizes(args, out), out.any_float(DType::bfloat16, "dtype"));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const FormatChecker format(check, args.format);
    plan.add(over(args.out, Dequantize{format.packed("codes", args),
                                       format.tensor_scale(args.codes, args.tensor_scale),
                                       stack_of(check, "out", args.out)}));
  }
};

}  // namespace
}  // namespace matmul::quantized

MERGANSER_OPERATOR(pack_weight, matmul::quantized::PackWeight);
MERGANSER_OPERATOR_WITH_WORKSPACE(quantize_weight, matmul::quantized::QuantizeWeight);
MERGANSER_OPERATOR(dequantize_weight, matmul::quantized::DequantizeWeight);

}  // namespace merganser
