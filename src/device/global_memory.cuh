#pragma once

#include <cstdint>

namespace merganser::device {

// Predicated stores. The compiler would branch around each, and move its address work inside.
__device__ inline void store_if(bool condition, void* address, std::uint32_t bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{condition}),
      "l"(__cvta_generic_to_global(address)), "r"(bits));
}

__device__ inline void store_if(bool condition, void* address, std::uint16_t bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{condition}),
      "l"(__cvta_generic_to_global(address)), "h"(bits));
}

__device__ inline void store_if(bool condition, void* address, uint4 bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{condition}),
      "l"(__cvta_generic_to_global(address)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
      : "memory");
}

__device__ inline void prefetch_to_l2(const void* address, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(int{condition}),
      "l"(__cvta_generic_to_global(address)));
}

__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace merganser::device
