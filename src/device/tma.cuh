#pragma once

#include <cuda.h>

#include <cstdint>

#include "device/warp.cuh"

// Hopper's tensor memory accelerator. One thread issues each call.
namespace merganser::device::tma {

// A box's first element, outermost axis first, as in make_tensor_map.
struct Corner {
  int index[4];
};

// `barrier` comes from Handover::expect_bytes.
__device__ inline void load(void* shared, const CUtensorMap& map, Corner at,
                            std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0])
               : "memory");
}

}  // namespace merganser::device::tma
