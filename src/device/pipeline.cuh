#pragma once

#include <cstdint>

#include "device/warp.cuh"

// A ring of stages in shared memory, which warps hand to each other through Hopper's mbarriers.
namespace merganser::device {

// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane index, it lets the compiler keep what
// that lane computes in uniform registers.
__device__ inline bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A trip around the ring. A barrier knows only the parity of its lap, so whoever waits for one lap
// must know that the lap before is complete. The lap before the first counts as complete.
struct Lap {
  std::uint32_t parity = 0;

  [[nodiscard]] __device__ Lap previous() const { return {parity ^ 1}; }
  [[nodiscard]] __device__ Lap next() const { return {parity ^ 1}; }
};

// A warp's place in the ring.
template <typename Stage, int kStages>
class RingCursor {
 public:
  __device__ explicit RingCursor(Stage (&stages)[kStages], int first = 0)
      : stage_(&stages[first]), index_(first) {}

  __device__ Stage& operator*() const { return *stage_; }
  __device__ Stage* operator->() const { return stage_; }
  [[nodiscard]] __device__ int index() const { return index_; }
  [[nodiscard]] __device__ Lap lap() const { return lap_; }

  // By at most kStages.
  __device__ void advance(int steps = 1) {
    const bool wraps = index_ + steps >= kStages;
    const int move = wraps ? steps - kStages : steps;
    stage_ += move;
    index_ += move;
    lap_.parity ^= wraps ? 1 : 0;
  }

 private:
  Stage* stage_;
  int index_;
  Lap lap_;
};

// Who touches the memory after a hand-over: threads only, or also TMA or wgmma.
enum class Reader : std::uint8_t { threads, async_units };

// Complete, once a lap, when its warps have signalled and the bytes announced have landed.
template <Reader kReader = Reader::threads>
class Handover {
 public:
  // By one thread, before a __syncthreads.
  __device__ void init(int warps) { init_for_threads(warps * kWarpSize); }

  // For a hand-over that single threads `arrive` at.
  __device__ void init_for_threads(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(threads)
                 : "memory");
    fence_async_proxy();
  }

  // Returns the barrier for copies of so many bytes to report to.
  __device__ std::uint32_t arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
    return address();
  }

  // At this hand-over in block `rank` of the cluster.
  __device__ void arrive_in_block_if(bool condition, int rank) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 there; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 there, "
        "%0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank), "r"(int{condition})
        : "memory");
  }

  // Once the thread's async_copy calls so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // By a whole warp: all that it reads and writes in the stage is done. Every lane arrives for
  // itself, which is quicker than electing one, and lets racecheck follow the ordering.
  __device__ void signal() {
    if constexpr (kReader == Reader::async_units) fence_async_proxy();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // By one thread, before its warp signals. Returns the barrier for the copy to report to.
  __device__ std::uint32_t expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
    return address();
  }

  __device__ void wait(Lap lap) {
#ifdef MERGANSER_BOUNDED_WAITS
    for (int tries = 0; !try_wait(lap); ++tries) {
      if (tries == 1 << 22) __trap();
    }
#else
    while (!try_wait(lap)) {
    }
#endif
  }

 private:
  __device__ std::uint32_t address() { return shared_address(&barrier_); }

  __device__ bool try_wait(Lap lap) {
    std::uint32_t complete;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(complete)
        : "r"(address()), "r"(lap.parity)
        : "memory");
    return complete != 0;
  }

  std::uint64_t barrier_;
};

}  // namespace merganser::device
