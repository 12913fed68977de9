#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "device/warp.cuh"

// Hopper's barriers in shared memory, which count both arrivals and the bytes of copies.
namespace merganser::device {

// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
__device__ inline void fence_async_proxy() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// A barrier knows only the parity of its phase, so whoever waits for one phase must know that the
// one before is complete. The phase before the first counts as complete.
struct Phase {
  std::uint32_t parity = 0;

  [[nodiscard]] __device__ Phase previous() const { return {parity ^ 1}; }
  [[nodiscard]] __device__ Phase next() const { return {parity ^ 1}; }
};

// How memory is touched after a barrier: by threads only, or also by TMA or wgmma.
enum class Proxy : std::uint8_t { generic, async };

// A phase completes when all have arrived and the expected bytes have landed.
template <Proxy kProxy = Proxy::generic>
class Mbarrier {
 public:
  // By one thread, before a __syncthreads.
  __device__ void init(int warps) { init_for_threads(warps * kWarpSize); }

  __device__ void init_for_threads(int threads) {
    cuda::ptx::mbarrier_init(&barrier_, threads);
    fence_async_proxy();
  }

  // Of a whole warp, every lane arrives for itself. That is quicker than electing one, and lets
  // racecheck follow the ordering.
  __device__ void arrive() {
    if constexpr (kProxy == Proxy::async) fence_async_proxy();
    // cuda::ptx has only the form that returns the barrier's state.
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Predicated: a branch on the lane would cost a main loop up to a tenth of its speed.
  __device__ void arrive_if(bool condition) {
    static_assert(kProxy == Proxy::generic);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(int{condition})
        : "memory");
  }

  // Returns the address for copies of so many bytes to report to.
  __device__ std::uint32_t arrive_expect_tx(int bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &barrier_, bytes);
    return address();
  }

  // Likewise, by one thread before its warp arrives.
  __device__ std::uint32_t expect_tx(int bytes) {
    using namespace cuda::ptx;
    mbarrier_expect_tx(sem_relaxed, scope_cta, space_shared, &barrier_, bytes);
    return address();
  }

  // At this barrier in block `rank` of the cluster.
  __device__ void arrive_remote_if(bool condition, int rank) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 there; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 there, "
        "%0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank), "r"(int{condition})
        : "memory");
  }

  // Once the thread's cp_async copies so far have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void wait(Phase phase) {
#ifdef MERGANSER_BOUNDED_WAITS
    for (int tries = 0; !cuda::ptx::mbarrier_try_wait_parity(&barrier_, phase.parity); ++tries) {
      if (tries == 1 << 22) __trap();
    }
#else
    while (!cuda::ptx::mbarrier_try_wait_parity(&barrier_, phase.parity)) {
    }
#endif
  }

 private:
  __device__ std::uint32_t address() { return shared_address(&barrier_); }

  std::uint64_t barrier_;
};

}  // namespace merganser::device
