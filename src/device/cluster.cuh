#pragma once

#include <cstdint>

#include "device/pipeline.cuh"

// Blocks of a Hopper cluster, which can write to each other's shared memory.
namespace merganser::device::cluster {

// The two halves of a barrier among all threads of the cluster. It publishes Handover::init, and
// shows that the other blocks have started.
__device__ inline void arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::
                   : "memory");
}
__device__ inline void wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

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
