#pragma once

#include <cstdint>

#include "device/tma.cuh"

// The loads of tma.cuh, with a word to L2 on how long to keep what they bring.
namespace merganser::device::tma {

struct CachePolicy {
  std::uint64_t bits;

  // What is read only once should make room before anything else does.
  __device__ explicit CachePolicy(bool read_once) {
    if (read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    }
  }
};

__device__ inline void load(void* shared, const CUtensorMap& map, Corner at, std::uint32_t barrier,
                            CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier), "l"(policy.bits)
      : "memory");
}

__device__ inline void load_to_blocks(void* shared, const CUtensorMap& map, Corner at,
                                      std::uint32_t barrier, std::uint16_t ranks,
                                      CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier), "h"(ranks), "l"(policy.bits)
      : "memory");
}

}  // namespace merganser::device::tma
