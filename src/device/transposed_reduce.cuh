#pragma once

#include "device/reduce.cuh"

namespace merganser::device {

// Four sums over each group of kLanes lanes, in a third of the shuffles: the first two steps each
// halve the values that a lane carries. Lane l gets the sum of values[l % 4].
template <int kLanes = kWarpSize, typename T>
__device__ T transposed_sum(const T (&values)[4]) {
  const auto halve = [](const T& first, const T& second, int distance) {
    const bool keeps_second = (lane_index() & distance) != 0;
    return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, distance);
  };
  T sum = halve(halve(values[0], values[1], 1), halve(values[2], values[3], 1), 2);
#pragma unroll
  for (int distance = 4; distance < kLanes; distance *= 2) sum = sum + shuffle_xor(sum, distance);
  return sum;
}

}  // namespace merganser::device
