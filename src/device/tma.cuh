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
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier)
      : "memory");
}

// The same box, to the same place and barrier in each block of the cluster that `ranks` has a bit
// for.
__device__ inline void load_to_blocks(void* shared, const CUtensorMap& map, Corner at,
                                      std::uint32_t barrier, std::uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier), "h"(ranks)
      : "memory");
}

// Leaves out what lies outside the tensor. Whoever wrote `shared` must have fenced it.
__device__ inline void store(const CUtensorMap& map, Corner at, std::uint32_t shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]), "r"(shared)
      : "memory");
}

// Closes a group of this thread's stores, which may be empty.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of its groups still read shared memory.
template <int kPending>
__device__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void prefetch_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0])
               : "memory");
}

}  // namespace merganser::device::tma
