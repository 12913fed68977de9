#pragma once

#include <concepts>
#include <cstdint>

#include "core/host_device.h"

namespace merganser::device {

inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Tells the compiler that all lanes hold this value. It serialises wgmma under any branch that it
// cannot prove uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

// True in one lane of the warp. Unlike a test of the lane index, it lets the compiler keep what
// that lane computes in uniform registers. It needs Hopper.
__device__ inline bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A barrier among `threads` threads of the block. Id 0 belongs to __syncthreads.
__device__ inline void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// __syncthreads, for warps that come to it at different places in the code.
__device__ inline void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
__device__ T* shared_pointer(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Hides where a value came from, so that the compiler neither recomputes nor moves it.
template <std::integral... Words>
__device__ void pin(Words&... values) {
  ([](auto& value) { asm volatile("" : "+r"(value)::"memory"); }(values), ...);
}

// The block's dynamic shared memory, aligned for the widest swizzle.
template <typename Storage>
__device__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

}  // namespace merganser::device
