#pragma once

#include <cstdint>

#include "device/shared_tile.cuh"
#include "device/tile.cuh"

// Hopper's asynchronous warpgroup products. Four warps stack their Tiles into 64 rows.
namespace merganser::device::wgmma {

// A right operand in shared memory, 16 deep. With kTransposed false it is stored as b in
// sum += a b^T (a row for each column of the sum); with true, as b in sum += a b.
template <bool kTransposed>
struct Operand {
  std::uint64_t descriptor;
};

namespace detail {

// `depth_step` and `width_step` are the bytes between core matrices along each axis of the product.
__device__ inline std::uint64_t describe(const void* start, int depth_step, int width_step,
                                         bool swizzled) {
  // Shared addresses have 18 bits, so the fields cannot overlap; a sum lets offsets fold in.
  const std::uint32_t low = shared_address(start) % (1 << 18) / 16 + (depth_step / 16 << 16);
  const std::uint32_t high = width_step / 16 | (swizzled ? 1 << 30 : 0);
  return std::uint64_t{high} << 32 | low;
}

__device__ inline std::uint64_t advance(std::uint64_t descriptor, unsigned bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<std::uint32_t>(descriptor) + bytes / 16);
}

}  // namespace detail

// Columns [depth, depth + 16) of every row.
template <int kRows>
__device__ Operand<false> columns(const SwizzledMatrix<kRows>& matrix, int depth) {
  return {detail::advance(detail::describe(&matrix, 16, 1024, true), depth * 2)};
}

template <int kRowStep, int kColumnStep>
__device__ Operand<false> columns(CoreMatrices<kRowStep, kColumnStep> matrix, int depth) {
  return {detail::advance(detail::describe(matrix.base, kColumnStep, kRowStep, false),
                          depth / 8 * kColumnStep)};
}

// Rows [depth, depth + 16).
template <int kRowStep, int kColumnStep>
__device__ Operand<true> rows(CoreMatrices<kRowStep, kColumnStep> matrix, int depth) {
  return {detail::advance(detail::describe(matrix.base, kRowStep, kColumnStep, false),
                          depth / 8 * kRowStep)};
}

// Orders earlier register writes, those of the left operands among them, before the next products.
template <int kTiles>
__device__ void begin(PackedTile<bf16> (&left)[kTiles]) {
#pragma unroll
  for (auto& tile : left) pin(tile);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes a group of products.
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending groups are running. `sum` is what the finished ones wrote.
template <int kPending, int kTiles>
__device__ void wait(Tile (&sum)[kTiles]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (Tile& tile : sum) pin(tile);
}

#define MERGANSER_TILE(i)                                                                        \
  "+f"(sum[i].x[0]), "+f"(sum[i].x[1]), "+f"(sum[i].x[2]), "+f"(sum[i].x[3]), "+f"(sum[i].x[4]), \
      "+f"(sum[i].x[5]), "+f"(sum[i].x[6]), "+f"(sum[i].x[7])
#define MERGANSER_WGMMA(width, sums, a0, a1, a2, a3, b_operand, keep, transposed, ...)             \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep                                      \
               ", 0;"                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 {" sums "}, {%" #a0   \
               ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_operand ", keep, 1, 1, %" #transposed "; }" \
               : __VA_ARGS__                                                                       \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b.descriptor),            \
                 "r"(int{accumulate}), "n"(int{kTransposed}))
#define MERGANSER_SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define MERGANSER_SUMS_32 \
  MERGANSER_SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define MERGANSER_SUMS_64                                            \
  MERGANSER_SUMS_32                                                  \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Starts sum = a b, or += with `accumulate`.
template <int kTiles, bool kTransposed>
__device__ void multiply(Tile (&sum)[kTiles], const PackedTile<bf16>& a, Operand<kTransposed> b,
                         bool accumulate) {
  if constexpr (kTiles == 2) {
    MERGANSER_WGMMA(32, MERGANSER_SUMS_16, 16, 17, 18, 19, 20, 21, 22, MERGANSER_TILE(0),
                    MERGANSER_TILE(1));
  } else if constexpr (kTiles == 4) {
    MERGANSER_WGMMA(64, MERGANSER_SUMS_32, 32, 33, 34, 35, 36, 37, 38, MERGANSER_TILE(0),
                    MERGANSER_TILE(1), MERGANSER_TILE(2), MERGANSER_TILE(3));
  } else {
    static_assert(kTiles == 8);
    MERGANSER_WGMMA(128, MERGANSER_SUMS_64, 64, 65, 66, 67, 68, 69, 70, MERGANSER_TILE(0),
                    MERGANSER_TILE(1), MERGANSER_TILE(2), MERGANSER_TILE(3), MERGANSER_TILE(4),
                    MERGANSER_TILE(5), MERGANSER_TILE(6), MERGANSER_TILE(7));
  }
}

#undef MERGANSER_TILE
#undef MERGANSER_WGMMA
#undef MERGANSER_SUMS_16
#undef MERGANSER_SUMS_32
#undef MERGANSER_SUMS_64

// Moves the warpgroup's register limit from the one that the kernel was launched with.
template <int kRegisters, int kAtLaunch>
__device__ void set_register_limit() {
  if constexpr (kRegisters > kAtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else if constexpr (kRegisters < kAtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

}  // namespace merganser::device::wgmma
