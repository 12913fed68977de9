#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"

// The total order of a row's elements, as unsigned integers.
namespace merganser::topk {

// A float's bits, flipped as for a radix sort so that they rise with the value. Both zeros map to
// one number and all NaNs to the highest; nothing maps to 0.
using OrderedBits = std::uint32_t;
inline constexpr OrderedBits kOrderedNan = 0xffffffff;
inline constexpr OrderedBits kOrderedInfinity = 0xff800000;
inline constexpr std::uint32_t kSignBit = 0x80000000;

MERGANSER_HOST_DEVICE inline OrderedBits to_ordered(float value) {
  // Adding zero turns -0 into +0, and on a GPU any NaN into 0x7fffffff.
#ifdef __CUDA_ARCH__
  const std::int32_t bits = __float_as_int(__fadd_rn(value, 0.0F));
#else
  const auto bits = std::isnan(value) ? 0x7fffffff : std::bit_cast<std::int32_t>(value + 0.0F);
#endif
  return bits ^ ((bits >> 31) | kSignBit);
}

// Ordered bits above an inverted column, so that no two elements of a row have the same.
using Key = std::uint64_t;

// A search goes through a key's bits, so those that never differ are best left out.
struct KeyFormat {
  int dropped_bits = 0;  // low ordered bits that a 16-bit float does not use
  int column_shift = 0;  // high bits of a word that no column uses

  [[nodiscard]] MERGANSER_HOST_DEVICE Key key(OrderedBits ordered, std::uint32_t column) const {
    return Key{ordered >> dropped_bits} << 32 | ~(column << column_shift);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE int column(Key key) const {
    return static_cast<int>(~static_cast<std::uint32_t>(key) >> column_shift);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE float value(Key key) const {
    const auto kept = static_cast<std::uint32_t>(key >> 32);
    const OrderedBits ordered = kept << dropped_bits;
    return std::bit_cast<float>(ordered >= kSignBit ? ordered ^ kSignBit : ~kept << dropped_bits);
  }
};

MERGANSER_HOST_DEVICE inline Key key_of(float value, int column) {
  return KeyFormat().key(to_ordered(value), column);
}
MERGANSER_HOST_DEVICE inline int column_of(Key key) { return KeyFormat().column(key); }
MERGANSER_HOST_DEVICE inline float from_ordered(OrderedBits ordered) {
  return KeyFormat().value(Key{ordered} << 32);
}

}  // namespace merganser::topk
