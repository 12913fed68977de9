#pragma once

#include "gemm/common/product.h"

// What the GPU tiers ask of a product's operands.
namespace merganser::matmul {

// The operand with its contiguous axis last, as a tensor map takes it.
inline Matrix as_stored(Matrix operand, Major major) {
  if (major == Major::mn) operand.stride[kRowAxis] = operand.stride[kColumnAxis];
  operand.stride[kColumnAxis] = 1;
  return operand;
}

MERGANSER_API Refusal dtype_refusal(const Product& product);
// It includes dtype_refusal.
MERGANSER_API Refusal tma_refusal(const Product& product, const Fusion& fusion = {});

}  // namespace merganser::matmul
