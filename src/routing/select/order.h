#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"

// The total order of a row's elements, as unsigned integers.
namespace merganser::selection {

// Rises with the value. The zeros share one, all NaNs share the highest, and no value has zero.
using Level = std::uint32_t;
inline constexpr Level kNanLevel = 0xffffffff;
inline constexpr Level kInfinityLevel = 0xff800000;
inline constexpr std::uint32_t kSignBit = 0x80000000;

MERGANSER_HOST_DEVICE inline Level level_of(float value) {
  // Adding zero turns -0 into +0, and on a GPU any NaN into 0x7fffffff.
#ifdef __CUDA_ARCH__
  const std::int32_t bits = __float_as_int(__fadd_rn(value, 0.0F));
#else
  const auto bits = std::isnan(value) ? 0x7fffffff : std::bit_cast<std::int32_t>(value + 0.0F);
#endif
  return bits ^ ((bits >> 31) | kSignBit);
}

// A level above an inverted column, so that no two elements of a row have the same.
using Key = std::uint64_t;

// A search goes through a key's bits, so those that never differ are best left out.
struct KeyFormat {
  int dropped_bits = 0;  // low bits of a level that a 16-bit float does not use
  int column_shift = 0;  // high bits of a word that no column uses

  [[nodiscard]] MERGANSER_HOST_DEVICE Key key(Level level, std::uint32_t column) const {
    return Key{level >> dropped_bits} << 32 | ~(column << column_shift);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE int column(Key key) const {
    return static_cast<int>(~static_cast<std::uint32_t>(key) >> column_shift);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE float value(Key key) const {
    const auto kept = static_cast<std::uint32_t>(key >> 32);
    const Level level = kept << dropped_bits;
    return std::bit_cast<float>(level >= kSignBit ? level ^ kSignBit : ~kept << dropped_bits);
  }
};

MERGANSER_HOST_DEVICE inline Key key_of(float value, int column) {
  return KeyFormat().key(level_of(value), column);
}
MERGANSER_HOST_DEVICE inline int column_of(Key key) { return KeyFormat().column(key); }
MERGANSER_HOST_DEVICE inline float value_of(Level level) {
  return KeyFormat().value(Key{level} << 32);
}

}  // namespace merganser::selection
