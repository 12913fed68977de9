#pragma once

#include <cstdint>

#include "device/fragment.cuh"
#include "device/vector.cuh"

// A partial row needs its values, its maximum and its sum of probs. Exported programs fix the
// workspace at one float beside the values, so every eight values carry the sum in their last bits.
namespace merganser::attention::paged {

inline constexpr int kCarriedBits = 32 / kVectorWidth;
inline constexpr std::uint32_t kCarriedMask = (1U << kCarriedBits) - 1;

__device__ inline float carrying_sum(float value, float sum, unsigned channel) {
  const std::uint32_t bits = __float_as_uint(sum) >> channel % kVectorWidth * kCarriedBits;
  return __uint_as_float((__float_as_uint(value) & ~kCarriedMask) | (bits & kCarriedMask));
}

// For one of a lane's two rows.
template <int kFragments>
__device__ __forceinline__ void carry_sum(device::AccFragment (&values)[kFragments], int half,
                                          float sum) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    float& value = values[i / 4](half, i % 4);
    value = carrying_sum(value, sum, device::fragment_column(i % 2));
  }
}

// Clears those bits, or an infinity would be a NaN.
__device__ inline float take_carried_sum(device::Vector<float>& values) {
  std::uint32_t sum = 0;
  values = device::Vector<float>::from([&](int i) {
    sum = __funnelshift_r(sum, __float_as_uint(values[i]), kCarriedBits);
    return __uint_as_float(__float_as_uint(values[i]) & ~kCarriedMask);
  });
  return __uint_as_float(sum);
}

}  // namespace merganser::attention::paged
