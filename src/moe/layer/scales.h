#pragma once

#include "moe/layer/plan.h"

namespace merganser::moe_layer {

// The scales of a float8 weight of [E, N, K], in the forms that a product takes.
class WeightScales {
 public:
  // `axes` spells the shape of those for blocks. It may add steps that make float32 of them.
  WeightScales(const Check& check, std::string_view name, const Tensor& scales,
               const Tensor& weight, std::string_view axes, Plan& plan);

  [[nodiscard]] quantized::Multiplication applied_to(quantized::Multiplication step,
                                                     const Tensor& row_scales) const;
  void apply_to(matmul::gemv::Gemv& product) const;

 private:
  Tensor given_;
  Tensor of_blocks_;  // an axis of one element broadcasts
  std::optional<Tensor> of_channels_{};
};

// Whether one covers 128 x 128, and not a channel or a matrix.
bool covers_blocks(const Tensor& scales, const Tensor& weight);

}  // namespace merganser::moe_layer
