#pragma once

#include <span>

#include "gemm/common/product.h"

// The host's part of gemm_with_epilogue.
namespace merganser::matmul {

// A tensor of up to four axes, as an epilogue reads it. It broadcasts along those that it lacks.
MERGANSER_API Matrix matrix_of(const Tensor& tensor);

struct CustomProduct {
  Product product;
  Matrix out;
  Tier tier;
};

MERGANSER_API CustomProduct check_custom_product(const Tensor& a, const Tensor& b,
                                                 const Tensor& out, std::span<const Tier> tiers,
                                                 const Context& context);

}  // namespace merganser::matmul
