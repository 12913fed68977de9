#pragma once

#include <cstdint>

#include "device/convert.cuh"
#include "device/global_memory.cuh"

// Eight neighbouring elements of a row, packed as in memory, and their loads and stores.
namespace merganser::device {

template <typename T>
struct Vector {
  static constexpr int kQuads = kVectorWidth * sizeof(T) / sizeof(uint4);

  union {
    Pair<T> pairs[kVectorWidth / 2];
    uint4 quads[kQuads];  // of 32-bit words
  };

  __device__ float operator[](int i) const {
    const float2 pair = unpack<T>(pairs[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  // The vector whose elements are element(i), rounded to T.
  template <typename Element>
  __device__ static Vector from(Element&& element) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVectorWidth; i += 2) {
      const float first = element(i);
      vector.pairs[i / 2] = pair_of<T>(first, element(i + 1));
    }
    return vector;
  }
};

// Rows pass through once, and should not push weights out of L1.
enum class Reuse : std::uint8_t { none, often };

// Predicated, for the compiler would branch around each load. Leaves `vector` alone otherwise.
template <Reuse kReuse, typename T>
__device__ void load_aligned_if(bool condition, Vector<T>& vector, const T* address) {
#define MERGANSER_LOAD_IF(qualifiers)                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" qualifiers \
               ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                             \
               : "+r"(quad.x), "+r"(quad.y), "+r"(quad.z), "+r"(quad.w)        \
               : "l"(__cvta_generic_to_global(address) + i * sizeof(uint4)), "r"(int{condition}))
#pragma unroll
  for (int i = 0; i < Vector<T>::kQuads; ++i) {
    uint4& quad = vector.quads[i];
    // A float32 vector's two loads share their sectors, so those do need L1.
    if constexpr (kReuse == Reuse::none && sizeof(T) == 2) {
      MERGANSER_LOAD_IF(".L1::no_allocate");
    } else {
      MERGANSER_LOAD_IF("");
    }
  }
#undef MERGANSER_LOAD_IF
}

// The vector that starts `shift` elements into `low` and goes on in `high`.
template <typename T>
__device__ Vector<T> straddle(const Vector<T>& low, const Vector<T>& high, int shift) {
  static_assert(sizeof(T) == 2);
  std::uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.pairs[i] : high.pairs[i - 4];
  // Registers cannot be indexed at run time, so the shift goes one bit of its size at a time.
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 4) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 2) != 0 ? words[i + 1] : words[i];
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.pairs[i] = __funnelshift_r(words[i], words[i + 1], shift * 16);
  return vector;
}

template <typename T>
__device__ void store_aligned_if(bool condition, const Vector<T>& vector, T* address) {
#pragma unroll
  for (int i = 0; i < Vector<T>::kQuads; ++i)
    store_if(condition, reinterpret_cast<uint4*>(address) + i, vector.quads[i]);
}

}  // namespace merganser::device
