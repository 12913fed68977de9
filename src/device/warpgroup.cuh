#pragma once

#include "device/warp.cuh"

// What warp specialisation needs: registers that move between roles, and an order among them.
namespace merganser::device {

inline constexpr int kWarpgroupWarps = 4;

// Moves the warpgroup's register limit from the one that the kernel was launched with.
template <int kRegisters, int kAtLaunch>
__device__ void set_max_registers() {
  if constexpr (kRegisters > kAtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else if constexpr (kRegisters < kAtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

// Warpgroups issue their MMAs in turn, the first one first, so that one's tensor-core work overlaps
// another's softmax or epilogue. It takes the named barriers from 1 on.
template <unsigned kWarpgroups>
class PingPongBarrier {
 public:
  __device__ explicit PingPongBarrier(unsigned warpgroup) : warpgroup_(warpgroup) {}

  // Once, by every warpgroup.
  __device__ void start() const {
    if (warpgroup_ == kWarpgroups - 1) arrive();
  }

  __device__ void wait() const { named_barrier_sync(static_cast<int>(1 + warpgroup_), kThreads); }

  // Lets the next warpgroup go, and does not wait.
  __device__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (warpgroup_ + 1) % kWarpgroups), "n"(kThreads)
                 : "memory");
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupWarps * kWarpSize;  // of this one and the next

  unsigned warpgroup_;
};

}  // namespace merganser::device
