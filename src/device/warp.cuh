#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace merganser::device {

inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Tells the compiler that all lanes hold this value. It serialises wgmma under any branch that it
// cannot prove uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

// The sum over four neighbouring lanes: those that share a row of a Tile.
__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// A barrier among `threads` threads of the block. Id 0 belongs to __syncthreads.
__device__ inline void sync_group(int id, int threads) {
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
__device__ inline void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// The block's dynamic shared memory, aligned for the widest swizzle.
template <typename Storage>
__device__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

}  // namespace merganser::device
