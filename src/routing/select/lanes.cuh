#pragma once

#include <cstdint>

#include "device/math.cuh"
#include "device/warp.cuh"
#include "routing/select/order.h"

// Sums and counts over a whole warp.
namespace merganser::selection {

using device::kAllLanes;
using device::lane_index;

__device__ inline float lanes_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline int lanes_sum(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, value));
}

// NaN counts as the largest.
__device__ inline float lanes_max(float value) {
  return value_of(__reduce_max_sync(kAllLanes, level_of(value)));
}

__device__ inline Key lanes_max(Key key) {
  const auto own = static_cast<Level>(key >> 32);
  const Level level = __reduce_max_sync(kAllLanes, own);
  return Key{level} << 32 |
         __reduce_max_sync(kAllLanes, own == level ? static_cast<std::uint32_t>(key) : 0U);
}

// The sum over this lane and those before it.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// How many of the lanes before this one are in a ballot.
__device__ inline int votes_before(unsigned ballot) {
  return __popc(ballot & ((1U << lane_index()) - 1));
}

__device__ inline float exp_of_difference(float value, float largest) {
  return device::fast_exp2((value - largest) * device::kLog2E);
}

}  // namespace merganser::selection
