#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "device/warp.cuh"

// Hopper's tensor memory accelerator. One thread issues each call, and a `barrier` is the address
// of an Mbarrier that expects the bytes.
namespace merganser::device::tma {

// A box's first element, outermost axis first, as in make_tensor_map.
struct Coordinates {
  int index[4];
};

__device__ inline void load(void* shared, const CUtensorMap& map, Coordinates at,
                            std::uint32_t barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_shared, cuda::ptx::space_global, shared, &map,
                                  {at.index[3], at.index[2], at.index[1], at.index[0]},
                                  shared_pointer<std::uint64_t>(barrier));
}

// The same box, to the same place and barrier in each block of the cluster that `ranks` has a bit
// for.
__device__ inline void load_multicast(void* shared, const CUtensorMap& map, Coordinates at,
                                      std::uint32_t barrier, std::uint16_t ranks) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, &map,
                                  {at.index[3], at.index[2], at.index[1], at.index[0]},
                                  shared_pointer<std::uint64_t>(barrier), ranks);
}

// Tells L2 how long to keep what a load brings.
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

__device__ inline void load(void* shared, const CUtensorMap& map, Coordinates at,
                            std::uint32_t barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0]),
      "r"(barrier), "l"(policy.bits)
      : "memory");
}

__device__ inline void load_multicast(void* shared, const CUtensorMap& map, Coordinates at,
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

// Leaves out what lies outside the tensor. Whoever wrote `shared` must have fenced it.
__device__ inline void store(const CUtensorMap& map, Coordinates at, std::uint32_t shared) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map,
                                  {at.index[3], at.index[2], at.index[1], at.index[0]},
                                  shared_pointer<void>(shared));
}

// These two take plain runs of memory, whose addresses and sizes are multiples of 16 bytes.
__device__ inline void load_bytes(void* shared, const void* global, int bytes,
                                  std::uint32_t barrier) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_shared, cuda::ptx::space_global, shared, global, bytes,
                           shared_pointer<std::uint64_t>(barrier));
}

// Adds each float32 atomically. It counts as a store.
__device__ inline void add_floats(void* global, const void* shared, int bytes) {
  cuda::ptx::cp_reduce_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared,
                                  cuda::ptx::op_add, static_cast<float*>(global),
                                  static_cast<const float*>(shared), bytes);
}

// Closes a group of this thread's stores, which may be empty.
__device__ inline void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

// Waits until at most kPending of its groups still read shared memory.
template <int kPending>
__device__ void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A plain run, as for load_bytes.
__device__ inline void prefetch_bytes(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
               "r"(bytes)
               : "memory");
}

__device__ inline void prefetch_to_l2(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.index[3]), "r"(at.index[2]), "r"(at.index[1]), "r"(at.index[0])
               : "memory");
}

}  // namespace merganser::device::tma
