#pragma once

#include "device/warp.cuh"

namespace merganser::device {

// Counts this warp at the barrier where others wait in sync_group, and goes on. `threads` counts
// both kinds. Those who waited see what the warp wrote before.
__device__ inline void arrive_at_group(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace merganser::device
