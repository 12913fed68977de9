#include "gemm/quantized/plan.h"

#include "gemm/quantized/checker.h"
#include "gemm/quantized/sm90/config.h"

namespace merganser::matmul::quantized {
namespace {

// Of a matrix that the groups divide.
View<2> rows_in(const Matrix& matrix) {
  View<2> view;
  view.data = matrix.data;
  view.dtype = matrix.dtype;
  view.stride[0] = matrix.stride[kRowAxis];
  view.stride[1] = matrix.stride[kColumnAxis];
  return view;
}

}  // namespace

void Multiplication::check_float8_weight(const Check& check, std::string_view name) const {
  constexpr std::string_view kNeeded =
      "expected int4 with groups of a multiple of 128 columns for the precision fp8, got ";
  if (!packed_) check.fail(name, kNeeded, "a weight that is not quantised");
  if (packed_->format != WeightFormat::int4)
    check.fail(name, kNeeded, kEnumNames<WeightFormat>[static_cast<int>(packed_->format)]);
  const int group_size = std::min(packed_->group_size, packed_->columns);
  check.that(group_size % kScaleBlock == 0, name, kNeeded, "groups of ", group_size);
}

void Multiplication::set_rounding(const Tensor& values, const Tensor& scales) {
  const grouped::GroupedProduct& grouped = plain_.grouped;
  rounding_ = {.rows = grouped.product.m,
               .columns = grouped.product.k,
               .in = rows_in(grouped.product.a),
               .indices = grouped.row_indices,
               .source_rows = grouped.source_rows,
               .values = View<2>(values),
               .scales = View<1>(scales)};
  Matrix& row_scale = plain_.fusion.affine.row_scale;
  row_scale.data = scales.data;
  row_scale.stride[kRowAxis] = 1;
}

QuantizedProduct Multiplication::product(Tier tier) const {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only a packed weight has such a product
  QuantizedProduct product{plain_.grouped, *packed_, transposed_};
  if (!rounding_) return product;
  product.grouped.row_indices = {};
  Matrix& a = product.grouped.product.a;
  a.data = rounding_->values.data;
  a.stride[kRowAxis] = rounding_->values.stride[0];
  a.stride[kColumnAxis] = 1;
  if (tier == Tier::sm90 && size_of(a.dtype) == 2 && sm90::multiplies_in_float8(product))
    a.dtype = DType::float8_e4m3fn;
  return product;
}

std::optional<gemv::Gemv> Multiplication::as_gemv(const QuantizedProduct& product) const {
  const Product& p = product.grouped.product;
  const Fusion& fusion = plain_.fusion;
  if (!product.is_dense() || transposed_ || rounding_ || p.tiling.rows != 0 || p.batch_invariant)
    return {};
  const gemv::Gemv few{.weight = product.weight,
                       .in = rows_in(p.a),
                       .affine = fusion.affine,
                       .activation = fusion.activation,
                       .gating = fusion.gating,
                       .clamp = fusion.clamp(),
                       .pre_activation = rows_in(fusion.pre_activation),
                       .out = rows_in(fusion.out),
                       .slots = p.m};
  return few.fits() ? std::optional(few) : std::nullopt;
}

}  // namespace merganser::matmul::quantized
