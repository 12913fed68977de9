#pragma once

#include <tuple>

#include "core/operator.h"
#include "merganser/rowwise.h"
#include "rowwise/gate/quantized.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<ScaleScope> = std::to_array<std::string_view>({"row", "group"});

}  // namespace merganser

// What the definitions of operators with a QuantizedResult share.
namespace merganser::rowwise {

inline constexpr std::tuple kQuantizedFields{
    field(Role::option, "quantize", &QuantizedResult::quantize),
    field(Role::option, "power_of_two_scales", &QuantizedResult::power_of_two_scales),
    field(Role::input, "static_scale", &QuantizedResult::static_scale),
    field(Role::output, "values", &QuantizedResult::values),
    field(Role::output, "scales", &QuantizedResult::scales),
};

inline void state_quantized(const Sizes& rows, const QuantizedResult& args, Outputs& out) {
  const bool groups = args.quantize == ScaleScope::group;
  out.add("values", rows, DType::float8_e4m3fn);
  out.add("scales", rows.with_last(groups ? rows[-1].blocks_of(Quantized::kGroup) : Size(1)),
          DType::float32);
}

// `name` is that of the checker's first operand.
inline Quantized check_quantized(const Check& check, const RowChecker& checker,
                                 std::string_view name, const QuantizedResult& args) {
  const int columns = checker.shape().columns;
  check.that(columns > 0, name, "expected at least one column to quantise, got 0");
  if (args.static_scale) {
    check.dtype("static_scale", *args.static_scale, DType::float32);
    check.that(args.static_scale->numel() == 1, "static_scale", "expected one element, got ",
               args.static_scale->numel());
    check.that(args.quantize == ScaleScope::row && !args.power_of_two_scales, "static_scale",
               "expected it only with quantize=row, and without power_of_two_scales");
  }
  const Rows values = checker.view("values", args.values);
  return {.values = values,
          .scales = checker.view("scales", args.scales),
          .static_scale =
              args.static_scale ? static_cast<const float*>(args.static_scale->data) : nullptr,
          .groups = args.quantize == ScaleScope::group,
          .powers_of_two = args.power_of_two_scales,
          .regular = columns % kVectorWidth == 0 && values.rows_aligned(kVectorWidth)};
}

}  // namespace merganser::rowwise
