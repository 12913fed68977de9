#pragma once

#include "gemm/common/product.h"
#include "merganser/quantized.h"

// How a quantised weight lies in memory. See docs/quantized-kernel.md.
namespace merganser::matmul::quantized {

MERGANSER_HOST_DEVICE constexpr int bits_of(WeightFormat format) {
  return format == WeightFormat::int8 || format == WeightFormat::fp8 ? 8 : 4;
}

// A packed row is padded with zero codes to a multiple of this.
inline constexpr int kRowCodes = 32;
inline constexpr int kDefaultZero = 8;
// Kernels subtract a zero point exactly up to this one. Packing makes the scale of any other NaN.
inline constexpr int kMaxZero = 127;

// A packed word's pair of e2m1 codes, with each one's sign at bit 15 of its half and its other bits
// at 8 to 6, as in bfloat16. Three pairs lie so that a shift does it, and the last has the bits
// that those leave.
MERGANSER_HOST_DEVICE constexpr std::uint32_t align_e2m1(std::uint32_t word, int pair) {
  return pair < 3 ? word << 3 * pair : (word >> 10 & 0x001b001b) * (1 << 2 | 1 << 7 | 1 << 12);
}

// Each 16 bytes of a row hold their codes in the order of an MMA's operand, so that a lane's word
// is its own: word q has the pairs of columns 8 p + 2 q and 8 p + 2 q + 1. A pair of 8-bit codes is
// a half of the word. A pair of 4-bit codes has a code in each half, which one mask then takes.
class CodePlace {
 public:
  MERGANSER_HOST_DEVICE constexpr CodePlace(WeightFormat format, int column)
      : format_(format), column_(column) {}

  // Which 16 bits of the row hold the code.
  [[nodiscard]] MERGANSER_HOST_DEVICE constexpr int half() const {
    const int word = column_ % 8 / 2;
    if (bits_of(format_) == 8) return column_ / 16 * 8 + 2 * word + column_ % 16 / 8;
    return column_ / 32 * 8 + 2 * word + column_ % 2;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE constexpr unsigned deposit(unsigned code) const {
    if (bits_of(format_) == 8) return code << column_ % 2 * 8;
    if (format_ == WeightFormat::int4) return code << 4 * pair();
    if (pair() < 3) return ((code & 8) << 12 | (code & 7) << 6) >> 3 * pair();
    return (code & 8) << 10 | (code & 6) << 9 | (code & 1) << 14;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE constexpr unsigned extract(unsigned bits) const {
    if (bits_of(format_) == 8) return bits >> column_ % 2 * 8 & 0xff;
    if (format_ == WeightFormat::int4) return bits >> 4 * pair() & 0xf;
    const unsigned aligned = align_e2m1(bits, pair());
    return (aligned >> 12 & 8) | (aligned >> 6 & 7);
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE constexpr int pair() const { return column_ % 32 / 8; }

  WeightFormat format_;
  int column_;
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

}  // namespace merganser::matmul::quantized
