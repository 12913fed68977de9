#pragma once

#include <cstdint>

#include "gemm/scaled/quantizer.h"
#include "rowwise/common/rows.h"

namespace merganser::rowwise {

// Where rows go as float8 values and their scales.
struct Quantized {
  static constexpr int kGroup = 128;

  Rows values, scales;
  const float* static_scale = nullptr;
  bool groups = false;  // or a scale for each row
  bool powers_of_two = false;
  bool regular = false;  // whether values can be stored eight at a time

  // From the largest magnitude_bits that shares the scale.
  [[nodiscard]] MERGANSER_HOST_DEVICE fp8::Quantizer quantizer(std::uint32_t amax) const {
    if (static_scale != nullptr) return {amax, *static_scale};
    // The next number that is 448 times a power of two. Past the last of those, it is a NaN.
    constexpr std::uint32_t kFractionOf448 = 3 << 21;
    constexpr std::uint32_t kFraction = (1 << 23) - 1;
    const std::uint32_t raised =
        ((amax + kFraction - kFractionOf448) & ~kFraction) | kFractionOf448;
    return fp8::Quantizer(powers_of_two ? raised : amax);
  }
};

}  // namespace merganser::rowwise
