#include "moe/layer/scales.h"

namespace merganser::moe_layer {
namespace {

// [E] and [E, N] as [E, 1, 1] and [E, N, 1].
Tensor with_three_axes(Tensor scales) {
  while (scales.rank < 3) scales.shape[scales.rank++] = 1;
  return scales;
}

// In float32. Absent scales give a one.
Tensor widened(const std::optional<Tensor>& scales, Plan& plan) {
  const Tensor like = with_three_axes(scales.value_or(Tensor()));
  const Tensor wide = plan.scratch(matmul::shape_of(like), DType::float32);
  plan.add(quantized::Sweep{like.shape[0], static_cast<int>(like.shape[1]),
                            static_cast<int>(like.shape[2]),
                            quantized::WidenScales{matrix_of(scales), matrix_of(wide)}});
  return wide;
}

}  // namespace

bool covers_blocks(const Tensor& scales, const Tensor& weight) {
  const Tensor padded = with_three_axes(scales);
  const auto& shape = padded.shape;
  if (padded.rank != 3 || shape[2] != 1) return true;
  return padded.numel() != 1 &&
         (shape[0] != weight.shape[0] || (shape[1] != 1 && shape[1] != weight.shape[1]));
}

WeightScales::WeightScales(const Check& check, std::string_view name, const Tensor& scales,
                           const Tensor& weight, std::string_view axes, Plan& plan)
    : given_(with_three_axes(scales)), of_blocks_(given_) {
  check.dtype(name, scales, std::array{DType::float32, DType::uint8});
  const bool by_blocks = covers_blocks(scales, weight);
  if (by_blocks) {
    using grouped::blocks_in;
    check.shape(name, scales,
                {weight.shape[0], blocks_in(weight.shape[1]), blocks_in(weight.shape[2])}, axes);
  }
  if (scales.dtype == DType::uint8) of_blocks_ = widened(of_blocks_, plan);
  if (by_blocks || of_blocks_.shape[1] <= 1) return;
  // The epilogue applies them, but the main loop takes the rows' scales only with a weight's.
  of_channels_ = transposed(of_blocks_);
  of_blocks_ = widened({}, plan);
}

quantized::Multiplication WeightScales::applied_to(quantized::Multiplication step,
                                                   const Tensor& row_scales) const {
  step->scaled(row_scales, of_blocks_).fusion.affine.column_scale = matrix_of(of_channels_);
  return step;
}

void WeightScales::apply_to(matmul::gemv::Gemv& product) const {
  product.storage = matmul::gemv::Storage::block_float8;
  if (of_channels_) {
    product.affine.column_scale = matrix_of(transposed(given_));
  } else {
    product.weight.scales = matrix_of(given_);
  }
}

}  // namespace merganser::moe_layer
