#pragma once

#include <cuda_fp8.h>

#include "device/wgmma.cuh"

// Warpgroup products whose operands are both in shared memory, in TMA's 128-byte swizzle.
namespace merganser::device::wgmma {

using e4m3 = __nv_fp8_e4m3;

// An operand 128 bytes deep, which makes kSlices products. Each of its rows takes 128 bytes, or
// with kTransposed, each 64 of its rows are the columns of a SwizzledMatrix<64>.
template <bool kTransposed>
class Panel {
 public:
  static constexpr int kSlices = 4;

  __device__ explicit Panel(const void* start)
      : descriptor_(
            detail::describe(start, kTransposed ? sizeof(SwizzledMatrix<64>) : 16, 1024, true)) {}

  // The like of it, so many bytes on.
  __device__ Panel operator+(int bytes) const {
    Panel moved = *this;
    moved.descriptor_ = detail::advance(descriptor_, bytes);
    return moved;
  }

  __device__ Operand<kTransposed> operator[](int slice) const {
    return {detail::advance(descriptor_, slice * (kTransposed ? kTile * 128 : 32))};
  }

 private:
  std::uint64_t descriptor_;
};

// Orders earlier accesses to the sums before the next products.
__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits until at most kPending groups are running. Pin what the finished ones wrote before using
// it.
template <int kPending>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The inputs pass as outputs, which numbers them alike at every width.
#define MERGANSER_TILE(i)                                                                        \
  "+f"(sum(i).x[0]), "+f"(sum(i).x[1]), "+f"(sum(i).x[2]), "+f"(sum(i).x[3]), "+f"(sum(i).x[4]), \
      "+f"(sum(i).x[5]), "+f"(sum(i).x[6]), "+f"(sum(i).x[7])
#define MERGANSER_SUMS_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define MERGANSER_SUMS_32 MERGANSER_SUMS_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define MERGANSER_SUMS_48 MERGANSER_SUMS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define MERGANSER_SUMS_64 MERGANSER_SUMS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define MERGANSER_SUMS_80 MERGANSER_SUMS_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define MERGANSER_SUMS_96 MERGANSER_SUMS_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define MERGANSER_SUMS_112 MERGANSER_SUMS_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define MERGANSER_SUMS_128 MERGANSER_SUMS_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define MERGANSER_SUMS_144 MERGANSER_SUMS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define MERGANSER_SUMS_160 MERGANSER_SUMS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define MERGANSER_SUMS_176 MERGANSER_SUMS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define MERGANSER_SUMS_192 MERGANSER_SUMS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define MERGANSER_SUMS_208 MERGANSER_SUMS_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define MERGANSER_SUMS_224 MERGANSER_SUMS_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define MERGANSER_SUMS_240 MERGANSER_SUMS_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define MERGANSER_SUMS_256 MERGANSER_SUMS_240 ",%123,%124,%125,%126,%127,%128,%129,%130"
#define MERGANSER_TILES_16 MERGANSER_TILE(0)
#define MERGANSER_TILES_32 MERGANSER_TILES_16, MERGANSER_TILE(1)
#define MERGANSER_TILES_48 MERGANSER_TILES_32, MERGANSER_TILE(2)
#define MERGANSER_TILES_64 MERGANSER_TILES_48, MERGANSER_TILE(3)
#define MERGANSER_TILES_80 MERGANSER_TILES_64, MERGANSER_TILE(4)
#define MERGANSER_TILES_96 MERGANSER_TILES_80, MERGANSER_TILE(5)
#define MERGANSER_TILES_112 MERGANSER_TILES_96, MERGANSER_TILE(6)
#define MERGANSER_TILES_128 MERGANSER_TILES_112, MERGANSER_TILE(7)
#define MERGANSER_TILES_144 MERGANSER_TILES_128, MERGANSER_TILE(8)
#define MERGANSER_TILES_160 MERGANSER_TILES_144, MERGANSER_TILE(9)
#define MERGANSER_TILES_176 MERGANSER_TILES_160, MERGANSER_TILE(10)
#define MERGANSER_TILES_192 MERGANSER_TILES_176, MERGANSER_TILE(11)
#define MERGANSER_TILES_208 MERGANSER_TILES_192, MERGANSER_TILE(12)
#define MERGANSER_TILES_224 MERGANSER_TILES_208, MERGANSER_TILE(13)
#define MERGANSER_TILES_240 MERGANSER_TILES_224, MERGANSER_TILE(14)
#define MERGANSER_TILES_256 MERGANSER_TILES_240, MERGANSER_TILE(15)
#define MERGANSER_WGMMA(width, types, layouts)                                          \
  if constexpr (kWidth == (width)) {                                                    \
    asm volatile(                                                                       \
        "{ .reg .pred keep; setp.ne.b32 keep, %2, 0; "                                  \
        "wgmma.mma_async.sync.aligned.m64n" #width types " {" MERGANSER_SUMS_##width    \
        "}, %0, %1, keep, 1, 1" layouts "; }"                                           \
        : "+l"(a.descriptor), "+l"(b.descriptor), "+r"(keep), MERGANSER_TILES_##width); \
  }
#define MERGANSER_ANY_WIDTH(types, layouts) \
  MERGANSER_WGMMA(16, types, layouts)       \
  MERGANSER_WGMMA(32, types, layouts)       \
  MERGANSER_WGMMA(48, types, layouts)       \
  MERGANSER_WGMMA(64, types, layouts)       \
  MERGANSER_WGMMA(80, types, layouts)       \
  MERGANSER_WGMMA(96, types, layouts)       \
  MERGANSER_WGMMA(112, types, layouts)      \
  MERGANSER_WGMMA(128, types, layouts)      \
  MERGANSER_WGMMA(144, types, layouts)      \
  MERGANSER_WGMMA(160, types, layouts)      \
  MERGANSER_WGMMA(176, types, layouts)      \
  MERGANSER_WGMMA(192, types, layouts)      \
  MERGANSER_WGMMA(208, types, layouts)      \
  MERGANSER_WGMMA(224, types, layouts)      \
  MERGANSER_WGMMA(240, types, layouts)      \
  MERGANSER_WGMMA(256, types, layouts)
#define MERGANSER_ANY_LAYOUT(types)             \
  if constexpr (kTransposedA && kTransposedB) { \
    MERGANSER_ANY_WIDTH(types, ", 1, 1")        \
  } else if constexpr (kTransposedA) {          \
    MERGANSER_ANY_WIDTH(types, ", 1, 0")        \
  } else if constexpr (kTransposedB) {          \
    MERGANSER_ANY_WIDTH(types, ", 0, 1")        \
  } else {                                      \
    MERGANSER_ANY_WIDTH(types, ", 0, 0")        \
  }

// Starts sum = a b^T, or += with `accumulate`, on 64 x kWidth sums whose tiles are sum(0),
// sum(1)...
template <typename T, int kWidth, bool kTransposedA, bool kTransposedB, typename Sum>
__device__ void multiply(Sum&& sum, Operand<kTransposedA> a, Operand<kTransposedB> b,
                         bool accumulate) {
  static_assert(kWidth % kTile == 0 && kWidth <= 256);
  int keep = accumulate;
  if constexpr (std::is_same_v<T, e4m3>) {
    static_assert(!kTransposedA && !kTransposedB);
    MERGANSER_ANY_WIDTH("k32.f32.e4m3.e4m3", "")
  } else if constexpr (std::is_same_v<T, bf16>) {
    MERGANSER_ANY_LAYOUT("k16.f32.bf16.bf16")
  } else {
    MERGANSER_ANY_LAYOUT("k16.f32.f16.f16")
  }
}

#undef MERGANSER_TILE
#undef MERGANSER_WGMMA
#undef MERGANSER_ANY_WIDTH
#undef MERGANSER_ANY_LAYOUT
#undef MERGANSER_SUMS_16
#undef MERGANSER_SUMS_32
#undef MERGANSER_SUMS_48
#undef MERGANSER_SUMS_64
#undef MERGANSER_SUMS_80
#undef MERGANSER_SUMS_96
#undef MERGANSER_SUMS_112
#undef MERGANSER_SUMS_128
#undef MERGANSER_SUMS_144
#undef MERGANSER_SUMS_160
#undef MERGANSER_SUMS_176
#undef MERGANSER_SUMS_192
#undef MERGANSER_SUMS_208
#undef MERGANSER_SUMS_224
#undef MERGANSER_SUMS_240
#undef MERGANSER_SUMS_256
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
