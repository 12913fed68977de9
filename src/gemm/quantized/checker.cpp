#include "gemm/quantized/checker.h"

#include <algorithm>

#include "gemm/grouped/checker.h"

namespace merganser::matmul::quantized {
namespace {

constexpr std::array kBytes{DType::uint8};

std::span<const DType> scale_types(WeightFormat format) {
  static constexpr std::array kFloat8{DType::float8_e4m3fn};
  static constexpr std::array kAny{DType::bfloat16, DType::float16, DType::float32, DType::uint8};
  if (format == WeightFormat::int4) return kFloatTypes;
  if (format == WeightFormat::mxfp4) return kBytes;
  if (format == WeightFormat::nvfp4) return kFloat8;
  return kAny;
}

}  // namespace

Matrix stack_of(const Check& check, std::string_view name, const std::optional<Tensor>& tensor) {
  Matrix stack = grouped::matrix_of(tensor);
  if (tensor)
    stack.stride[grouped::kGroupAxis] = check.merged_stride(name, *tensor, tensor->rank - 2);
  return stack;
}

FormatChecker::FormatChecker(Check check, WeightFormat format, std::string_view prefix)
    : check_(check), format_(format), prefix_(prefix) {
  const auto number = static_cast<std::size_t>(format);
  if (number >= kEnumNames<WeightFormat>.size())
    check.fail(prefix_ + "format", "expected a WeightFormat, got ", number);
}

std::string_view FormatChecker::format_name() const {
  return kEnumNames<WeightFormat>[static_cast<std::size_t>(format_)];
}

void FormatChecker::dtype(std::string_view name, const Tensor& tensor,
                          std::span<const DType> allowed) const {
  if (std::ranges::count(allowed, tensor.dtype) != 0) return;
  check_.fail(name, "expected dtype ", join(allowed, " or "), " for ", format_name(), ", got ",
              tensor.dtype);
}

int FormatChecker::group_size(std::string_view name, std::int64_t columns,
                              std::int64_t groups) const {
  const std::int64_t size = groups > 0 && columns % groups == 0 ? columns / groups : 0;
  const auto require = [&](bool holds, std::string_view needed) {
    check_.that(holds || (columns == 0 && groups == 0), name, "expected a group size of ", needed,
                " for ", format_name(), ", got ", groups, " groups in K = ", columns);
  };
  if (format_ == WeightFormat::nvfp4) {
    require(size == 16, "16");
    return 16;
  }
  if (format_ == WeightFormat::mxfp4) {
    require(size == 32, "32");
  } else if (format_ == WeightFormat::int4) {
    require(groups == 1 || size == 32 || size == 64 || size == 128, "32, 64, 128 or K");
  } else {
    require(groups == 1 || (size > 0 && size % kRowCodes == 0), "K or a multiple of 32");
  }
  return std::max(ceil_div(static_cast<int>(size), kRowCodes), 1) * kRowCodes;
}

int FormatChecker::scales(const Tensor& values, const Tensor& scales,
                          const std::optional<Tensor>& zeros, bool packed) const {
  const std::string name = prefix_ + "scales";
  const std::string_view axes = packed ? "..., K / G, N" : "..., N, K / G";
  check_.rank(name, scales, values.rank, axes);
  Tensor expected = values;
  expected.shape[values.rank - 1] = packed ? rows_of(scales) : columns_of(scales);
  const int size = group_size(name, columns_of(values), columns_of(expected));
  expected = transposed(expected, packed);
  check_.shape(name, scales, shape_of(expected), axes);
  dtype(name, scales, scale_types(format_));
  if (zeros) {
    const std::string of_zeros = prefix_ + "zeros";
    check_.that(format_ == WeightFormat::int4, of_zeros, "expected none for ", format_name(),
                ", since only int4 has zero points");
    check_.shape(of_zeros, *zeros, shape_of(expected), axes);
    dtype(of_zeros, *zeros, kBytes);
  }
  return size;
}

Matrix FormatChecker::tensor_scale(const Tensor& values, const std::optional<Tensor>& scale) const {
  Matrix stack;
  if (!scale) return stack;
  const std::string name = prefix_ + "tensor_scale";
  const auto leading = shape_of(values).first(values.rank - 2);
  if (scale->numel() != 1 && !std::ranges::equal(shape_of(*scale), leading)) {
    check_.fail(name, "expected shape [", join(leading), "] or one element, got [",
                join(shape_of(*scale)), "]");
  }
  check_.dtype(name, *scale, DType::float32);
  stack.data = scale->data;
  stack.stride[grouped::kGroupAxis] = check_.merged_stride(name, *scale, scale->rank);
  return stack;
}

PackedWeight FormatChecker::packed(std::string_view name, const QuantizedWeight& weight) const {
  const Tensor& codes = weight.codes;
  if (codes.rank < 2) check_.rank(name, codes, 2, "..., N, bytes");
  dtype(name, codes, kBytes);
  Tensor values = codes;  // only its shape counts
  std::int64_t& columns = values.shape[values.rank - 1];
  grouped::check_extents(check_, name, values);
  columns *= 8 / bits_of(format_);
  check_.that(columns % kRowCodes == 0, name, "expected packed rows of a multiple of ", kRowCodes,
              " codes, got ", columns);
  if (weight.padding < 0 || weight.padding >= kRowCodes || weight.padding > columns)
    check_.fail(prefix_ + "padding", "expected what rounds K up to 32, got ", weight.padding);
  columns -= weight.padding;
  grouped::check_extents(check_, name, values);

  const PackedWeight packed{.format = format_,
                            .rows = static_cast<int>(rows_of(values)),
                            .columns = static_cast<int>(columns),
                            .group_size = scales(values, weight.scales, weight.zeros, true),
                            .codes = stack_of(check_, name, codes),
                            .scales = stack_of(check_, prefix_ + "scales", weight.scales),
                            .zeros = stack_of(check_, prefix_ + "zeros", weight.zeros)};
  if (codes.numel() != 0 && !packed.codes.rows_aligned(16)) {
    check_.fail(name, "expected contiguous rows that are aligned to 16 bytes, got strides [",
                join(std::span(codes.strides).first(codes.rank)), "] at ", codes.data);
  }
  return packed;
}

Weight FormatChecker::weight(std::string_view name, const QuantizedWeight& weight,
                             DType of_x) const {
  const PackedWeight checked = packed(name, weight);
  Tensor values = weight.codes;
  values.data = nullptr;
  values.dtype = of_x;
  values.shape[values.rank - 1] = checked.columns;
  return {values, checked, tensor_scale(values, weight.tensor_scale)};
}

}  // namespace merganser::matmul::quantized
