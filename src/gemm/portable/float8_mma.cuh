#pragma once

#include "device/mma.cuh"

// Products of float8_e4m3fn tiles of 16 rows x 32 bytes, on cards with and without an instruction
// for them.
namespace merganser::matmul::portable {

struct Float8 {};

#if __CUDA_ARCH__ >= 890

struct Float8Tile {
  // What a sum of products must be multiplied by.
  static constexpr float kSumFactor = 1;

  device::PackedTile<Float8> bytes;

  __device__ static Float8Tile from(const device::PackedTile<Float8>& bytes) { return {bytes}; }
};

__device__ inline void mma(device::Tile& sum, const Float8Tile& a, const Float8Tile& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float* d = &sum.x[4 * n];
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.bytes.x[0]), "r"(a.bytes.x[1]), "r"(a.bytes.x[2]), "r"(a.bytes.x[3]),
          "r"(b.bytes.x[n]), "r"(b.bytes.x[n + 2]));
  }
}

#else

// The even and the odd depths in float16. Moving a value's bits there divides it by exactly 256.
struct Float8Tile {
  static constexpr float kSumFactor = 256 * 256;

  device::PackedTile<device::fp16> even;
  device::PackedTile<device::fp16> odd;

  __device__ static Float8Tile from(const device::PackedTile<Float8>& bytes) {
    Float8Tile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t word = bytes.x[i];
      const std::uint32_t magnitudes = word & 0x7f7f7f7f;
      // Only a NaN carries into the eighth bit, which then completes float16's exponent.
      const std::uint32_t wide = magnitudes | ((magnitudes + 0x01010101) & 0x80808080);
      tile.even.x[i] = (wide << 7 & 0x7f807f80) | (word << 8 & 0x80008000);
      tile.odd.x[i] = (wide >> 1 & 0x7f807f80) | (word & 0x80008000);
    }
    return tile;
  }
};

__device__ inline void mma(device::Tile& sum, const Float8Tile& a, const Float8Tile& b) {
  device::mma(sum, a.even, b.even);
  device::mma(sum, a.odd, b.odd);
}

#endif

}  // namespace merganser::matmul::portable
