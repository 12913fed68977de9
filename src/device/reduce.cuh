#pragma once

#include <cstdint>
#include <functional>

#include "device/warp.cuh"

// Reductions and scans over a warp's lanes. The whole warp calls each.
namespace merganser::device {

// Which lanes a butterfly pairs first. It decides how a sum of floats rounds.
enum class Butterfly : std::uint8_t { nearest_first, farthest_first };

// Every lane gets the result of its group of kLanes neighbours.
template <int kLanes = kWarpSize, Butterfly kOrder = Butterfly::nearest_first, typename T,
          typename Combine>
__device__ T warp_reduce(T value, Combine&& combine) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const int distance = kOrder == Butterfly::nearest_first ? step : kLanes / 2 / step;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = kWarpSize, Butterfly kOrder = Butterfly::nearest_first, typename T>
__device__ T warp_sum(T value) {
  return warp_reduce<kLanes, kOrder>(value, std::plus{});
}

// Over the four lanes that share a row of an AccFragment.
__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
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
