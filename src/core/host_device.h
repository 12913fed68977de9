#pragma once

#include <cstdint>

// Marks logic that kernels run and host tests can call.
#ifdef __CUDACC__
#define MERGANSER_HOST_DEVICE __host__ __device__
#else
#define MERGANSER_HOST_DEVICE
#endif

namespace merganser {

inline constexpr int kWarpSize = 32;
inline constexpr int kVectorWidth = 8;  // elements of a row that a thread moves at a time

template <typename Int>
MERGANSER_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace merganser
