#pragma once

#include <cstdint>

#include "device/math.cuh"
#include "device/vector.cuh"
#include "rowwise/gate/quantized.h"

namespace merganser::rowwise {

// That neighbouring threads need for a group, with a vector each.
inline constexpr int kGroupLanes = Quantized::kGroup / kVectorWidth;

// A statistic for RowReduce: the largest magnitude_bits.
struct Largest {
  std::uint32_t bits = 0;

  template <typename T>
  __device__ static Largest of(const device::Vector<T>& vector) {
    float least = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      least = device::min_keeping_nan(least, -fabsf(vector[i]));
    return {fp8::magnitude_bits(least)};
  }

  __device__ Largest operator+(Largest other) const { return {max(bits, other.bits)}; }
};

// The vector that starts a row or a group stores its scale too.
template <typename T>
__device__ void store_quantized(const device::Vector<T>& y, const fp8::Quantizer& quantizer,
                                const Quantized& to, RowIndex at, int column, int columns) {
  if (column >= columns) return;
  if (column % Quantized::kGroup == 0 && (to.groups || column == 0))
    *to.scales.at<float>(at.outer, at.head, column / Quantized::kGroup) = quantizer.scale();
  const uint2 words{quantizer.values(y[0], y[1], y[2], y[3]),
                    quantizer.values(y[4], y[5], y[6], y[7])};
  auto* value = to.values.at<std::uint8_t>(at.outer, at.head, column);
  if (to.regular) {
    *reinterpret_cast<uint2*>(value) = words;
    return;
  }
  const std::uint64_t bytes = std::uint64_t{words.y} << 32 | words.x;
#pragma unroll 1
  for (int i = 0; i < min(columns - column, kVectorWidth); ++i)
    value[i * to.values.stride[2]] = bytes >> 8 * i;
}

}  // namespace merganser::rowwise
