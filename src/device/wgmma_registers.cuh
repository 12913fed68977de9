#pragma once

#include <type_traits>

#include "device/wgmma_shared.cuh"

// Warpgroup products whose left operand is in registers.
namespace merganser::device::wgmma {

// Orders earlier register writes, those of the left operands among them, before the next products.
template <int kTiles>
__device__ void begin(PackedTile<fp16> (&left)[kTiles]) {
#pragma unroll
  for (auto& tile : left) pin(tile);
  begin();
}

// MERGANSER_TILES_N visits each tile of N columns but the first, with its operands' numbers.
#define MERGANSER_TILES_16(tile)
#define MERGANSER_TILES_32(tile) MERGANSER_TILES_16(tile) tile(1, 8, 9, 10, 11, 12, 13, 14, 15)
#define MERGANSER_TILES_48(tile) MERGANSER_TILES_32(tile) tile(2, 16, 17, 18, 19, 20, 21, 22, 23)
#define MERGANSER_TILES_64(tile) MERGANSER_TILES_48(tile) tile(3, 24, 25, 26, 27, 28, 29, 30, 31)
#define MERGANSER_TILES_80(tile) MERGANSER_TILES_64(tile) tile(4, 32, 33, 34, 35, 36, 37, 38, 39)
#define MERGANSER_TILES_96(tile) MERGANSER_TILES_80(tile) tile(5, 40, 41, 42, 43, 44, 45, 46, 47)
#define MERGANSER_TILES_112(tile) MERGANSER_TILES_96(tile) tile(6, 48, 49, 50, 51, 52, 53, 54, 55)
#define MERGANSER_TILES_128(tile) MERGANSER_TILES_112(tile) tile(7, 56, 57, 58, 59, 60, 61, 62, 63)
#define MERGANSER_TILES_144(tile) MERGANSER_TILES_128(tile) tile(8, 64, 65, 66, 67, 68, 69, 70, 71)
#define MERGANSER_TILES_160(tile) MERGANSER_TILES_144(tile) tile(9, 72, 73, 74, 75, 76, 77, 78, 79)
#define MERGANSER_TILES_176(tile) MERGANSER_TILES_160(tile) tile(10, 80, 81, 82, 83, 84, 85, 86, 87)
#define MERGANSER_TILES_192(tile) MERGANSER_TILES_176(tile) tile(11, 88, 89, 90, 91, 92, 93, 94, 95)
#define MERGANSER_TILES_208(tile) \
  MERGANSER_TILES_192(tile) tile(12, 96, 97, 98, 99, 100, 101, 102, 103)
#define MERGANSER_TILES_224(tile) \
  MERGANSER_TILES_208(tile) tile(13, 104, 105, 106, 107, 108, 109, 110, 111)
#define MERGANSER_TILES_240(tile) \
  MERGANSER_TILES_224(tile) tile(14, 112, 113, 114, 115, 116, 117, 118, 119)
#define MERGANSER_TILES_256(tile) \
  MERGANSER_TILES_240(tile) tile(15, 120, 121, 122, 123, 124, 125, 126, 127)
#define MERGANSER_NAMES(i, a, b, c, d, e, f, g, h) \
  ",%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define MERGANSER_SUM(i)                                                                         \
  "+f"(sum(i).x[0]), "+f"(sum(i).x[1]), "+f"(sum(i).x[2]), "+f"(sum(i).x[3]), "+f"(sum(i).x[4]), \
      "+f"(sum(i).x[5]), "+f"(sum(i).x[6]), "+f"(sum(i).x[7])
#define MERGANSER_NEXT_SUM(i, ...) , MERGANSER_SUM(i)
// clang-format off
#define MERGANSER_WGMMA(type, width, a0, a1, a2, a3, right, keep, transposed)             \
  if constexpr (kWidth == (width)) {                                                      \
    asm volatile(                                                                         \
        "{ .reg .pred keep; setp.ne.b32 keep, %" #keep ", 0; "                            \
        "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type               \
        " {%0,%1,%2,%3,%4,%5,%6,%7" MERGANSER_TILES_##width(MERGANSER_NAMES) "}, "        \
        "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, "                                      \
        "%" #right ", keep, 1, 1, %" #transposed "; }"                                    \
        : MERGANSER_SUM(0) MERGANSER_TILES_##width(MERGANSER_NEXT_SUM)                    \
        : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b.descriptor),          \
          "r"(int{accumulate}), "n"(int{kTransposed}));                                   \
  }
// clang-format on
#define MERGANSER_ANY_WIDTH(type)                               \
  MERGANSER_WGMMA(type, 16, 8, 9, 10, 11, 12, 13, 14)           \
  MERGANSER_WGMMA(type, 32, 16, 17, 18, 19, 20, 21, 22)         \
  MERGANSER_WGMMA(type, 48, 24, 25, 26, 27, 28, 29, 30)         \
  MERGANSER_WGMMA(type, 64, 32, 33, 34, 35, 36, 37, 38)         \
  MERGANSER_WGMMA(type, 80, 40, 41, 42, 43, 44, 45, 46)         \
  MERGANSER_WGMMA(type, 96, 48, 49, 50, 51, 52, 53, 54)         \
  MERGANSER_WGMMA(type, 112, 56, 57, 58, 59, 60, 61, 62)        \
  MERGANSER_WGMMA(type, 128, 64, 65, 66, 67, 68, 69, 70)        \
  MERGANSER_WGMMA(type, 144, 72, 73, 74, 75, 76, 77, 78)        \
  MERGANSER_WGMMA(type, 160, 80, 81, 82, 83, 84, 85, 86)        \
  MERGANSER_WGMMA(type, 176, 88, 89, 90, 91, 92, 93, 94)        \
  MERGANSER_WGMMA(type, 192, 96, 97, 98, 99, 100, 101, 102)     \
  MERGANSER_WGMMA(type, 208, 104, 105, 106, 107, 108, 109, 110) \
  MERGANSER_WGMMA(type, 224, 112, 113, 114, 115, 116, 117, 118) \
  MERGANSER_WGMMA(type, 240, 120, 121, 122, 123, 124, 125, 126) \
  MERGANSER_WGMMA(type, 256, 128, 129, 130, 131, 132, 133, 134)

// Starts sum = a b^T, or += with `accumulate`, on 64 x kWidth sums whose tiles are sum(0),
// sum(1)... `a` must keep its value until the product has been waited for.
template <typename T, int kWidth, bool kTransposed, typename Sum>
__device__ __forceinline__ void multiply(Sum&& sum, const PackedTile<T>& a, Operand<kTransposed> b,
                                         bool accumulate) {
  static_assert(kWidth % kTile == 0 && kWidth <= 256);
  if constexpr (std::is_same_v<T, bf16>) {
    MERGANSER_ANY_WIDTH("bf16")
  } else {
    MERGANSER_ANY_WIDTH("f16")
  }
}

#undef MERGANSER_ANY_WIDTH
#undef MERGANSER_WGMMA
#undef MERGANSER_NEXT_SUM
#undef MERGANSER_SUM
#undef MERGANSER_NAMES
#undef MERGANSER_TILES_16
#undef MERGANSER_TILES_32
#undef MERGANSER_TILES_48
#undef MERGANSER_TILES_64
#undef MERGANSER_TILES_80
#undef MERGANSER_TILES_96
#undef MERGANSER_TILES_112
#undef MERGANSER_TILES_128
#undef MERGANSER_TILES_144
#undef MERGANSER_TILES_160
#undef MERGANSER_TILES_176
#undef MERGANSER_TILES_192
#undef MERGANSER_TILES_208
#undef MERGANSER_TILES_224
#undef MERGANSER_TILES_240
#undef MERGANSER_TILES_256

}  // namespace merganser::device::wgmma
