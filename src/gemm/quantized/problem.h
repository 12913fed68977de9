#pragma once

#include "core/divisor.h"
#include "gemm/grouped/problem.h"
#include "merganser/quantized.h"

// A product with a quantised weight, as every tier takes it. See docs/quantized-kernel.md.
namespace merganser::matmul::quantized {

MERGANSER_HOST_DEVICE constexpr int bits_of(WeightFormat format) {
  return format == WeightFormat::int8 || format == WeightFormat::fp8 ? 8 : 4;
}

// A packed row is padded with zero codes to a multiple of this.
inline constexpr int kRowCodes = 32;
inline constexpr int kDefaultZero = 8;
// Kernels subtract a zero point exactly up to this one. Packing makes the scale of any other NaN.
inline constexpr int kMaxZero = 127;

// Each 16 bytes of a row hold their codes in the order of an MMA's operand, so that a lane's word
// is its own: word q has the pairs of columns 8 p + 2 q and 8 p + 2 q + 1. A pair of 8-bit codes is
// a half of the word. A pair of 4-bit codes is nibble p of both halves, which one mask then takes.
struct CodePlace {
  int byte;
  int shift;

  MERGANSER_HOST_DEVICE static constexpr CodePlace of(int bits, int column) {
    const int word = column % 8 / 2;
    if (bits == 8) return {column / 16 * 16 + 4 * word + column % 16 / 8 * 2 + column % 2, 0};
    const int pair = column % 32 / 8;
    return {column / 32 * 16 + 4 * word + column % 2 * 2 + pair / 2, pair % 2 * 4};
  }
};

// W[n, k] = (decode(code) - zero) scale, for each group of a GroupedProduct. The tensor's own scale
// is left to the epilogue, as a row_scale.
struct PackedWeight {
  WeightFormat format;
  int rows;     // N
  int columns;  // K
  // The columns that share a scale: 16 for nvfp4, 32 for mxfp4, and else any multiple of 32. With
  // one scale for a row, that is K rounded up.
  int group_size;
  Matrix codes;   // [.., N, bytes] of uint8. Rows are contiguous, and aligned to 16 bytes.
  Matrix scales;  // [.., K / group_size, N]. Of uint8, an entry s means 2^(s - 127).
  Matrix zeros;   // likewise, of uint8, and only for int4. Absent, they are kDefaultZero.

  [[nodiscard]] MERGANSER_HOST_DEVICE int row_bytes() const {
    return ceil_div(columns, kRowCodes) * (kRowCodes * bits_of(format) / 8);
  }
};

// acc = a W^T, or with `transposed` a W. `grouped` has a ragged M and no b, and a dense product is
// one group with no sizes. `a` has 16 bits, or on the CPU any floating dtype.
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
