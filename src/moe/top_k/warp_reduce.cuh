#pragma once

#include <cstdint>

#include "device/math.cuh"
#include "device/reduce.cuh"
#include "moe/top_k/key.h"

// Whole-warp reductions. Integers and keys take one redux.sync per word.
namespace merganser::topk {

using device::kAllLanes;
using device::lane_index;
using device::warp_sum;

__device__ inline int warp_sum(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, value));
}

// NaN counts as the largest.
__device__ inline float warp_max(float value) {
  return from_ordered(__reduce_max_sync(kAllLanes, to_ordered(value)));
}

__device__ inline Key warp_max(Key key) {
  const auto own = static_cast<OrderedBits>(key >> 32);
  const OrderedBits ordered = __reduce_max_sync(kAllLanes, own);
  return Key{ordered} << 32 |
         __reduce_max_sync(kAllLanes, own == ordered ? static_cast<std::uint32_t>(key) : 0U);
}

// How many of the lanes before this one are in a ballot.
__device__ inline int ballot_prefix(unsigned ballot) {
  return __popc(ballot & ((1U << lane_index()) - 1));
}

__device__ inline float exp_of_difference(float value, float largest) {
  return device::fast_exp2((value - largest) * device::kLog2E);
}

}  // namespace merganser::topk
