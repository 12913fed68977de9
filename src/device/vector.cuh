#pragma once

#include <cstdint>

#include "device/convert.cuh"

// Eight neighbouring elements of a row, packed as in memory, and their loads and stores.
namespace merganser::device {

template <typename T>
struct Vector {
  static constexpr int kWidth = 8;
  static constexpr int kPieces = kWidth * sizeof(T) / sizeof(uint4);

  union {
    Pair<T> pairs[kWidth / 2];
    uint4 pieces[kPieces];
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
    for (int i = 0; i < kWidth; i += 2) {
      const float first = element(i);
      vector.pairs[i / 2] = pair_of<T>(first, element(i + 1));
    }
    return vector;
  }

  template <typename U>
  [[nodiscard]] __device__ Vector<U> as() const {
    if constexpr (std::is_same_v<T, U>) {
      return *this;
    } else {
      return Vector<U>::from([&](int i) { return (*this)[i]; });
    }
  }
};

// Rows pass through once, and should not push weights out of L1.
enum class Reuse : std::uint8_t { none, often };

template <Reuse kReuse>
__device__ uint4 load_piece(const void* address) {
  if constexpr (kReuse == Reuse::often) return __ldg(static_cast<const uint4*>(address));
  uint4 piece;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
               : "l"(__cvta_generic_to_global(address)));
  return piece;
}

template <Reuse kReuse, typename T>
__device__ Vector<T> load_aligned(const T* address) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < Vector<T>::kPieces; ++i) {
    // A float32 vector's two loads share their sectors, so those do need L1.
    vector.pieces[i] = load_piece<sizeof(T) == 2 ? kReuse : Reuse::often>(
        reinterpret_cast<const uint4*>(address) + i);
  }
  return vector;
}

// From the two aligned vectors around it, which must both be readable.
template <typename T>
__device__ Vector<T> load_shifted(const T* address) {
  static_assert(sizeof(T) == 2);
  const auto bytes = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address) % 16);
  const char* aligned = reinterpret_cast<const char*>(address) - bytes;
  const uint4 low = load_piece<Reuse::often>(aligned);
  const uint4 high = load_piece<Reuse::often>(aligned + 16);
  std::uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // Registers cannot be indexed at run time, so the shift goes one bit of its size at a time.
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (bytes & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (bytes & 4) != 0 ? words[i + 1] : words[i];
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    vector.pairs[i] = __funnelshift_r(words[i], words[i + 1], bytes % 4 * 8);
  return vector;
}

template <typename T>
__device__ void store_aligned(const Vector<T>& vector, T* address) {
#pragma unroll
  for (int i = 0; i < Vector<T>::kPieces; ++i)
    reinterpret_cast<uint4*>(address)[i] = vector.pieces[i];
}

}  // namespace merganser::device
