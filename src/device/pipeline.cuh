#pragma once

#include <cstdint>

#include "device/warp.cuh"

// Hand-overs between warps through shared memory, on Hopper's mbarriers.
namespace merganser::device {

// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Who touches the memory after a hand-over: threads only, or also TMA or wgmma.
enum class Reader : std::uint8_t { threads, async_units };

// One hand-over for each step of a loop, on a ring of barriers. Step n is complete when its warps
// have signalled it and the bytes announced for it have landed. A barrier remembers only the parity
// of its lap, so whoever waits for step n must know that step n - kRing is complete, and nobody may
// signal step n + kRing before that waiter has passed.
template <int kRing, Reader kReader = Reader::threads>
class Handover {
 public:
  // By one thread, before a __syncthreads.
  __device__ void init(int warps) {
    for (int step = 0; step < kRing; ++step) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(step)), "r"(warps)
                   : "memory");
    }
    fence_async_proxy();
  }

  // By a whole warp: everything that it has read and written for `step` is done.
  __device__ void signal(std::uint32_t step) {
    if constexpr (kReader == Reader::async_units) fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(step)) : "memory");
    }
  }

  // By one thread, before its warp signals. Returns the barrier for the copy to report to.
  __device__ std::uint32_t expect_bytes(std::uint32_t step, int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address(step)),
                 "r"(bytes)
                 : "memory");
    return address(step);
  }

  __device__ void wait(std::uint32_t step) {
#ifdef MERGANSER_BOUNDED_WAITS
    for (int tries = 0; !try_wait(step); ++tries) {
      if (tries == 1 << 22) __trap();
    }
#else
    while (!try_wait(step)) {
    }
#endif
  }

 private:
  __device__ std::uint32_t address(std::uint32_t step) {
    return shared_address(&barriers_[step % kRing]);
  }

  __device__ bool try_wait(std::uint32_t step) {
    std::uint32_t complete;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(complete)
        : "r"(address(step)), "r"(step / kRing % 2)
        : "memory");
    return complete != 0;
  }

  std::uint64_t barriers_[kRing];
};

}  // namespace merganser::device
