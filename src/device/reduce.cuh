#pragma once

#include <bit>
#include <cstdint>
#include <functional>

#include "device/warp.cuh"

// Reductions and scans over a warp's lanes. The whole warp calls each.
namespace merganser::device {

// What the lane at `distance`, by exclusive or, holds.
template <typename T>
__device__ T shuffle_xor(T value, int distance) {
  constexpr auto kWordBytes = sizeof(std::uint32_t);
  struct Words {
    std::uint32_t of[sizeof(T) / kWordBytes];
  };
  auto words = std::bit_cast<Words>(value);
#pragma unroll
  for (std::uint32_t& word : words.of) word = __shfl_xor_sync(kAllLanes, word, distance);
  return std::bit_cast<T>(words);
}

// A butterfly: every lane gets the result of its group of so many neighbours, a power of two.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine&& combine, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

template <typename T>
__device__ T warp_sum(T value, int lanes = kWarpSize) {
  return warp_reduce(value, [](const T& a, const T& b) { return a + b; }, lanes);
}

// Over the four lanes that share a row of an AccFragment.
__device__ inline float quad_sum(float value) { return warp_sum(value, 4); }

__device__ inline float quad_max(float value) {
  return warp_reduce(value, [](float a, float b) { return fmaxf(a, b); }, 4);
}

// Over this lane and the `reach` lanes before it, by default all.
template <typename T, typename Combine = std::plus<>>
__device__ T inclusive_scan(T value, Combine&& combine = {}, int reach = lane_index()) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (distance <= reach) value = combine(value, earlier);
  }
  return value;
}

}  // namespace merganser::device
