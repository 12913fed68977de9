#pragma once

#include <cstdint>

#include "device/warp.cuh"

// What TMA does to plain runs of memory, with no tensor map. Addresses and sizes are multiples of
// 16 bytes, and one thread issues each call.
namespace merganser::device::tma {

// `barrier` comes from Handover::expect_bytes.
__device__ inline void load_bytes(void* shared, const void* global, int bytes,
                                  std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(barrier)
      : "memory");
}

// Adds each float32 atomically. It counts as a store: whoever wrote `shared` must have fenced it.
__device__ inline void add_floats(void* global, const void* shared, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(global)),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

}  // namespace merganser::device::tma
