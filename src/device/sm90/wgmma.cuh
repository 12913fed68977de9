#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "device/fragment.cuh"
#include "device/sm90/smem_descriptor.cuh"

// Hopper's asynchronous warpgroup MMA. Four warps stack their AccFragments into 64 rows.
namespace merganser::device::wgmma {

using e4m3 = __nv_fp8_e4m3;

// Orders earlier accesses to registers before the next MMAs.
__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Also keeps the compiler from computing the operands `a` after the fence.
template <typename T, int kFragments>
__device__ void fence(OperandFragment<T> (&a)[kFragments]) {
#pragma unroll
  for (auto& fragment : a) pin(fragment);
  fence();
}

// Closes a group of MMAs.
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending groups are running. Pin what the finished ones wrote before using
// it, or pass it as `acc`.
template <int kPending>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <int kPending, int kFragments>
__device__ void wait(AccFragment (&acc)[kFragments]) {
  wait<kPending>();
#pragma unroll
  for (AccFragment& fragment : acc) pin(fragment);
}

// Inline PTX needs every operand's number as a literal. MERGANSER_FRAGMENTS_N visits each fragment
// of N columns but the first, and MERGANSER_ANY_WIDTH gives the seven numbers that follow those.
// clang-format off
#define MERGANSER_FRAGMENTS_16(f)
#define MERGANSER_FRAGMENTS_32(f) MERGANSER_FRAGMENTS_16(f) f(1, 8, 9, 10, 11, 12, 13, 14, 15)
#define MERGANSER_FRAGMENTS_48(f) MERGANSER_FRAGMENTS_32(f) f(2, 16, 17, 18, 19, 20, 21, 22, 23)
#define MERGANSER_FRAGMENTS_64(f) MERGANSER_FRAGMENTS_48(f) f(3, 24, 25, 26, 27, 28, 29, 30, 31)
#define MERGANSER_FRAGMENTS_80(f) MERGANSER_FRAGMENTS_64(f) f(4, 32, 33, 34, 35, 36, 37, 38, 39)
#define MERGANSER_FRAGMENTS_96(f) MERGANSER_FRAGMENTS_80(f) f(5, 40, 41, 42, 43, 44, 45, 46, 47)
#define MERGANSER_FRAGMENTS_112(f) MERGANSER_FRAGMENTS_96(f) f(6, 48, 49, 50, 51, 52, 53, 54, 55)
#define MERGANSER_FRAGMENTS_128(f) MERGANSER_FRAGMENTS_112(f) f(7, 56, 57, 58, 59, 60, 61, 62, 63)
#define MERGANSER_FRAGMENTS_144(f) MERGANSER_FRAGMENTS_128(f) f(8, 64, 65, 66, 67, 68, 69, 70, 71)
#define MERGANSER_FRAGMENTS_160(f) MERGANSER_FRAGMENTS_144(f) f(9, 72, 73, 74, 75, 76, 77, 78, 79)
#define MERGANSER_FRAGMENTS_176(f) MERGANSER_FRAGMENTS_160(f) f(10, 80, 81, 82, 83, 84, 85, 86, 87)
#define MERGANSER_FRAGMENTS_192(f) MERGANSER_FRAGMENTS_176(f) f(11, 88, 89, 90, 91, 92, 93, 94, 95)
#define MERGANSER_FRAGMENTS_208(f) MERGANSER_FRAGMENTS_192(f) f(12, 96, 97, 98, 99, 100, 101, 102, 103)
#define MERGANSER_FRAGMENTS_224(f) MERGANSER_FRAGMENTS_208(f) f(13, 104, 105, 106, 107, 108, 109, 110, 111)
#define MERGANSER_FRAGMENTS_240(f) MERGANSER_FRAGMENTS_224(f) f(14, 112, 113, 114, 115, 116, 117, 118, 119)
#define MERGANSER_FRAGMENTS_256(f) MERGANSER_FRAGMENTS_240(f) f(15, 120, 121, 122, 123, 124, 125, 126, 127)
#define MERGANSER_ANY_WIDTH(issue, ...) \
  issue(16, 8, 9, 10, 11, 12, 13, 14, __VA_ARGS__) \
  issue(32, 16, 17, 18, 19, 20, 21, 22, __VA_ARGS__) \
  issue(48, 24, 25, 26, 27, 28, 29, 30, __VA_ARGS__) \
  issue(64, 32, 33, 34, 35, 36, 37, 38, __VA_ARGS__) \
  issue(80, 40, 41, 42, 43, 44, 45, 46, __VA_ARGS__) \
  issue(96, 48, 49, 50, 51, 52, 53, 54, __VA_ARGS__) \
  issue(112, 56, 57, 58, 59, 60, 61, 62, __VA_ARGS__) \
  issue(128, 64, 65, 66, 67, 68, 69, 70, __VA_ARGS__) \
  issue(144, 72, 73, 74, 75, 76, 77, 78, __VA_ARGS__) \
  issue(160, 80, 81, 82, 83, 84, 85, 86, __VA_ARGS__) \
  issue(176, 88, 89, 90, 91, 92, 93, 94, __VA_ARGS__) \
  issue(192, 96, 97, 98, 99, 100, 101, 102, __VA_ARGS__) \
  issue(208, 104, 105, 106, 107, 108, 109, 110, __VA_ARGS__) \
  issue(224, 112, 113, 114, 115, 116, 117, 118, __VA_ARGS__) \
  issue(240, 120, 121, 122, 123, 124, 125, 126, __VA_ARGS__) \
  issue(256, 128, 129, 130, 131, 132, 133, 134, __VA_ARGS__)
#define MERGANSER_NUMBERS(i, a, b, c, d, e, f, g, h) ",%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define MERGANSER_ACC(i)                                                      \
  "+f"(acc(i).x[0]), "+f"(acc(i).x[1]), "+f"(acc(i).x[2]), "+f"(acc(i).x[3]), \
  "+f"(acc(i).x[4]), "+f"(acc(i).x[5]), "+f"(acc(i).x[6]), "+f"(acc(i).x[7])
#define MERGANSER_NEXT_ACC(i, ...) , MERGANSER_ACC(i)
#define MERGANSER_WGMMA(n, types, keep, operands, ...)                             \
  if constexpr (kN == (n)) {                                                       \
    asm volatile(                                                                  \
        "{ .reg .pred keep; setp.ne.b32 keep, %" #keep ", 0; "                     \
        "wgmma.mma_async.sync.aligned.m64n" #n types " {%0,%1,%2,%3,%4,%5,%6,%7"   \
        MERGANSER_FRAGMENTS_##n(MERGANSER_NUMBERS) "}, " operands "; }"            \
        : MERGANSER_ACC(0) MERGANSER_FRAGMENTS_##n(MERGANSER_NEXT_ACC) __VA_ARGS__); \
  }
#define MERGANSER_MAJOR_true(transposed) ", %" #transposed
#define MERGANSER_MAJOR_false(transposed)
#define MERGANSER_FROM_REGISTERS(n, a0, a1, a2, a3, b_, keep, transposed, types, has_major)    \
  MERGANSER_WGMMA(n, types, keep,                                                              \
      "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_ ", keep, 1, 1"                         \
      MERGANSER_MAJOR_##has_major(transposed),                                                 \
      : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b.bits), "r"(int{accumulate}), \
        "n"(int{kTransposedB}))
#define MERGANSER_MAJORS_true(ta, tb) ", %" #ta ", %" #tb
#define MERGANSER_MAJORS_false(ta, tb)
#define MERGANSER_FROM_SMEM(n, a_, b_, keep_, ta, tb, unused0, unused1, types, has_majors)         \
  MERGANSER_WGMMA(n, types, keep_,                                                                 \
      "%" #a_ ", %" #b_ ", keep, 1, 1" MERGANSER_MAJORS_##has_majors(ta, tb),                      \
      , "+l"(a.bits), "+l"(b.bits), "+r"(keep) : "n"(int{kTransposedA}), "n"(int{kTransposedB}))
// clang-format on

// Issues acc = a b^T, or += with `accumulate`, on a 64 x kN accumulator whose fragments are acc(0),
// acc(1)... `a` must keep its value until the MMA has been waited for.
template <typename T, int kN, bool kTransposedB, typename Acc>
__device__ __forceinline__ void mma(Acc&& acc, const OperandFragment<T>& a,
                                    SmemDescriptor<kTransposedB> b, bool accumulate) {
  static_assert(kN % kFragmentSize == 0 && kN <= 256);
  if constexpr (std::is_same_v<T, e4m3>) {
    static_assert(!kTransposedB);
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_REGISTERS, "k32.f32.e4m3.e4m3", false)
  } else if constexpr (std::is_same_v<T, bf16>) {
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_REGISTERS, "k16.f32.bf16.bf16", true)
  } else {
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_REGISTERS, "k16.f32.f16.f16", true)
  }
}

template <int kFragments, typename T, bool kTransposedB>
__device__ void mma(AccFragment (&acc)[kFragments], const OperandFragment<T>& a,
                    SmemDescriptor<kTransposedB> b, bool accumulate) {
  mma<T, kFragments * kFragmentSize>([&](int i) -> AccFragment& { return acc[i]; }, a, b,
                                     accumulate);
}

// With both operands in shared memory.
template <typename T, int kN, bool kTransposedA, bool kTransposedB, typename Acc>
__device__ void mma(Acc&& acc, SmemDescriptor<kTransposedA> a, SmemDescriptor<kTransposedB> b,
                    bool accumulate) {
  static_assert(kN % kFragmentSize == 0 && kN <= 256);
  int keep = accumulate;
  if constexpr (std::is_same_v<T, e4m3>) {
    static_assert(!kTransposedA && !kTransposedB);
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_SMEM, "k32.f32.e4m3.e4m3", false)
  } else if constexpr (std::is_same_v<T, bf16>) {
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_SMEM, "k16.f32.bf16.bf16", true)
  } else {
    MERGANSER_ANY_WIDTH(MERGANSER_FROM_SMEM, "k16.f32.f16.f16", true)
  }
}

}  // namespace merganser::device::wgmma
