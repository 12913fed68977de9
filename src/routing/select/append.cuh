#pragma once

#include <cstdint>

namespace merganser::selection {

// Stores two words at a shared address, and steps past them. From C++, the compiler would spend
// further moves on each address.
__device__ inline void append_if(std::uint32_t condition, std::uint32_t& address, std::uint32_t low,
                                 std::uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.shared.v2.b32 [%0], {%2, %3};"
      "@p add.u32 %0, %0, 8; }"
      : "+r"(address)
      : "r"(condition), "r"(low), "r"(high)
      : "memory");
}

}  // namespace merganser::selection
