#pragma once

#include <cstdint>

#include "attention/append/problem.h"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention::append {

template <typename T>
__device__ void store(const device::Vector<T>& vector, float scale, const View<4>& cache,
                      std::int64_t offset) {
  const auto scaled = [&](int i) { return vector[i] / scale; };
  if (cache.dtype == DType::float8_e4m3fn) {
    std::uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      bytes |= std::uint64_t{saturated_e4m3(scaled(i))} << 8 * i;
    *reinterpret_cast<std::uint64_t*>(cache.at<std::uint8_t>() + offset) = bytes;
  } else {
    device::store_aligned_if(true, scale == 1 ? vector : device::Vector<T>::from(scaled),
                             cache.at<T>() + offset);
  }
}

// By the half of a warp that holds a group of a ScaledRow. `factor` is 1, or NaN.
template <typename T>
__device__ void store_in_scaled_row(const device::Vector<T>& vector, float factor,
                                    std::uint8_t* row, int channel) {
  const auto x = [&](int i) { return vector[i] * factor; };
  if (channel >= ScaledRow::kQuantized) {
    return device::store_aligned_if(
        channel < ScaledRow::kChannels, device::Vector<device::bf16>::from(x),
        reinterpret_cast<device::bf16*>(row + ScaledRow::wide_byte(channel)));
  }
  std::uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) amax = max(amax, fp8::magnitude_bits(x(i)));
  const unsigned half_warp = 0xffffU << (device::lane_index() & 16);
  const fp8::Quantizer quantizer(__reduce_max_sync(half_warp, amax));
  *reinterpret_cast<uint2*>(row + channel) = {quantizer.values(x(0), x(1), x(2), x(3)),
                                              quantizer.values(x(4), x(5), x(6), x(7))};
  if (channel % ScaledRow::kGroup == 0)
    *reinterpret_cast<float*>(row + ScaledRow::scale_byte(channel)) = quantizer.scale();
}

}  // namespace merganser::attention::append
