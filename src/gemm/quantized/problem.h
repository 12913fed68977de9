#pragma once

#include "core/divisor.h"
#include "gemm/formats/packed_weight.h"
#include "gemm/grouped/problem.h"

// A product with a quantised weight, as every tier takes it. See docs/quantized-kernel.md.
namespace merganser::matmul::quantized {

// acc = a W^T, or with `transposed` a W. `grouped` has a ragged M and no b, and a dense product is
// one group with no sizes. `a` has 16 bits, or on the CPU any floating dtype. On Hopper it may also
// be what a RowRounding wrote in float8.
struct QuantizedProduct {
  grouped::GroupedProduct grouped;
  PackedWeight weight;
  bool transposed = false;

  [[nodiscard]] bool is_dense() const { return grouped.groups.count == 1 && !grouped.groups.sizes; }
};

// `multiply` takes what `refusal` lets pass, and no Fusion::backward. Unless the product is dense,
// it needs grouped::kMultiplyWorkspace.
template <Tier kTier>
Refusal refusal(const QuantizedProduct& product, const Fusion& fusion);
template <Tier kTier>
void multiply(const QuantizedProduct& product, const Fusion& fusion, const Context& context);

template <>
Refusal refusal<Tier::cpu>(const QuantizedProduct&, const Fusion&);
template <>
Refusal refusal<Tier::sm80>(const QuantizedProduct&, const Fusion&);
template <>
Refusal refusal<Tier::sm90>(const QuantizedProduct&, const Fusion&);
template <>
void multiply<Tier::cpu>(const QuantizedProduct&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm80>(const QuantizedProduct&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm90>(const QuantizedProduct&, const Fusion&, const Context&);

}  // namespace merganser::matmul::quantized
