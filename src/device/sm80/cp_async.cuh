#pragma once

#include <cstdint>

// Copies from global to shared memory that hold no registers on their way (cp.async). Each thread
// waits for its own.
namespace merganser::device::cp_async {

// Reads `bytes` at a global address, and fills up to kBytes with zeros.
template <int kBytes>
__device__ void copy(std::uint32_t shared, std::uint64_t global, int bytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

template <int kBytes>
__device__ void copy(std::uint32_t shared, const void* global, int bytes = kBytes) {
  copy<kBytes>(shared, std::uint64_t{__cvta_generic_to_global(global)}, bytes);
}

// Closes a group of copies.
__device__ inline void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending groups are on their way.
template <int kPending>
__device__ void wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace merganser::device::cp_async
