#pragma once

#include <cstdint>

#include "device/sm90/mbarrier.cuh"

// Blocks of a Hopper cluster, which can write to each other's shared memory.
namespace merganser::device::cluster {

namespace detail {

// cuda::ptx lacks the aligned forms, which spare the warp a test for divergence.
__device__ inline void arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

}  // namespace detail

// The two halves of a barrier among all threads of the cluster. It publishes Mbarrier::init, and
// shows that the other blocks have started.
__device__ inline void arrive() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  detail::arrive_relaxed();
}
__device__ inline void wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// In place of `arrive`: publishes what this thread has written to its shared memory.
__device__ inline void arrive_publishing() {
  // A plain release would also wait for global memory, for about a microsecond.
  cuda::ptx::fence_sync_restrict(cuda::ptx::sem_release, cuda::ptx::space_shared,
                                 cuda::ptx::scope_cluster);
  detail::arrive_relaxed();
}

// What lies at the shared address `local` in block `rank`.
__device__ inline float4 read(std::uint32_t local, int rank) {
  float4 value;
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
      : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
      : "r"(local), "r"(rank)
      : "memory");
  return value;
}

// Writes `value` where `local` lies in block `rank`, and counts its bytes on that block's
// `barrier`.
__device__ inline void send(float value, const float* local, std::uint32_t barrier, int rank) {
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %1, %3; mapa.shared::cluster.u32 done, "
      "%2, %3;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %0, [done]; }" ::"f"(
          value),
      "r"(shared_address(local)), "r"(barrier), "r"(rank)
      : "memory");
}

}  // namespace merganser::device::cluster
