#pragma once

#include <span>
#include <string_view>

#include "core/operator.h"
#include "gemm/quantized/plan.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<WeightFormat> =
    std::to_array<std::string_view>({"int4", "mxfp4", "nvfp4", "int8", "fp8"});
template <>
inline constexpr auto kEnumNames<Precision> = std::to_array<std::string_view>({"fp8"});

}  // namespace merganser

// What the formats ask of a weight. Each error names the format.
namespace merganser::matmul::quantized {

inline constexpr std::tuple kWeightFields{
    field(Role::input, "codes", &QuantizedWeight::codes),
    field(Role::input, "scales", &QuantizedWeight::scales),
    field(Role::input, "zeros", &QuantizedWeight::zeros),
    field(Role::input, "tensor_scale", &QuantizedWeight::tensor_scale),
    field(Role::option, "format", &QuantizedWeight::format),
    field(Role::option, "padding", &QuantizedWeight::padding),
};

// [..., N, K]
inline Sizes weight_sizes(const QuantizedWeight& weight, const Outputs& out) {
  const Sizes codes = out.of(weight.codes);
  const Size padded = codes[-1] * (8 / bits_of(weight.format));
  return codes.with_last((padded - out.of(weight.padding)).at_least(0));
}

// [..., rows, columns], with the leading axes merged into kGroupAxis.
Matrix stack_of(const Check& check, std::string_view name, const std::optional<Tensor>& tensor);

class FormatChecker {
 public:
  // The names of a weight's scales, zeros and tensor_scale start with `prefix`.
  FormatChecker(Check check, WeightFormat format, std::string_view prefix = {});

  void dtype(std::string_view name, const Tensor& tensor, std::span<const DType> allowed) const;
  // PackedWeight::group_size, for a row of so many columns and scales.
  [[nodiscard]] int group_size(std::string_view name, std::int64_t columns,
                               std::int64_t groups) const;
  // Of a weight with the shape of `values`. They are [..., N, K / G] until they are packed.
  int scales(const Tensor& values, const Tensor& scales, const std::optional<Tensor>& zeros,
             bool packed) const;
  [[nodiscard]] Matrix tensor_scale(const Tensor& values, const std::optional<Tensor>& scale) const;
  // `name` is that of the codes.
  [[nodiscard]] PackedWeight packed(std::string_view name, const QuantizedWeight& weight) const;
  // For a product with an x of this dtype.
  [[nodiscard]] Weight weight(std::string_view name, const QuantizedWeight& weight,
                              DType of_x) const;

 private:
  [[nodiscard]] std::string_view format_name() const;

  Check check_;
  WeightFormat format_;
  std::string prefix_;
};

}  // namespace merganser::matmul::quantized
