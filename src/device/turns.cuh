#pragma once

#include "device/warp.cuh"

namespace merganser::device {

// Warpgroups that do something in turn, the first one first. They use the barriers from 1 on.
template <unsigned kGroups>
class Turns {
 public:
  __device__ explicit Turns(unsigned group) : group_(group) {}

  // Once, by every group.
  __device__ void start() const {
    if (group_ == kGroups - 1) pass();
  }

  __device__ void await() const { sync_group(static_cast<int>(1 + group_), kThreads); }

  // It does not wait.
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (group_ + 1) % kGroups), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kThreads = 2 * 4 * kWarpSize;  // of the group that passes and of the next

  unsigned group_;
};

}  // namespace merganser::device
