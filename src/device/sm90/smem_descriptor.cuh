#pragma once

#include <cstdint>

#include "device/smem_tile.cuh"

// How wgmma is told where an operand lies in shared memory, for each layout. `k` runs along the
// summed axis.
namespace merganser::device::wgmma {

// A slice of 16 along k. With kTransposed false it is K-major, as b in acc += a b^T; with true it
// is MN-major, as b in acc += a b.
template <bool kTransposed>
struct SmemDescriptor {
  std::uint64_t bits;
};

namespace detail {

// The offsets are the bytes between core matrices along each axis, by PTX's names.
__device__ inline std::uint64_t encode(const void* start, int leading_offset, int stride_offset,
                                       bool swizzled) {
  // Shared addresses have 18 bits, so the fields cannot overlap; a sum lets offsets fold in.
  const std::uint32_t low = shared_address(start) % (1 << 18) / 16 + (leading_offset / 16 << 16);
  const std::uint32_t high = stride_offset / 16 | (swizzled ? 1 << 30 : 0);
  return std::uint64_t{high} << 32 | low;
}

__device__ inline std::uint64_t advance(std::uint64_t descriptor, unsigned bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<std::uint32_t>(descriptor) + bytes / 16);
}

}  // namespace detail

// `columns` takes columns [k, k + 16) of a matrix, and `rows` its rows [k, k + 16).
template <int kRows>
__device__ SmemDescriptor<false> columns(const SwizzledMatrix<kRows>& matrix, int k) {
  return {detail::advance(detail::encode(&matrix, 16, 1024, true), k * 2)};
}

template <int kRowStep, int kColumnStep>
__device__ SmemDescriptor<false> columns(CoreMatrices<kRowStep, kColumnStep> matrix, int k) {
  return {detail::advance(detail::encode(matrix.base, kColumnStep, kRowStep, false),
                          k / 8 * kColumnStep)};
}

template <int kRowStep, int kColumnStep>
__device__ SmemDescriptor<true> rows(CoreMatrices<kRowStep, kColumnStep> matrix, int k) {
  return {
      detail::advance(detail::encode(matrix.base, kRowStep, kColumnStep, false), k / 8 * kRowStep)};
}

// Of a matrix that lies as neighbouring blocks of 64 columns. `first_row` is a multiple of 8, and
// `first_column` one of 64.
template <int kRows>
__device__ SmemDescriptor<false> columns(const SwizzledMatrix<kRows>* blocks, unsigned k,
                                         unsigned first_row = 0) {
  const unsigned offset = k / 64 * sizeof(*blocks) + first_row * 128 + k % 64 * 2;
  return {detail::advance(detail::encode(blocks, 16, 1024, true), offset)};
}

template <int kRows>
__device__ SmemDescriptor<true> rows(const SwizzledMatrix<kRows>* blocks, unsigned k,
                                     unsigned first_column = 0) {
  const unsigned offset = first_column / 64 * sizeof(*blocks) + k * 128;
  return {detail::advance(detail::encode(blocks, sizeof(*blocks), 1024, true), offset)};
}

// Of a matrix whose every eight rows lie in one run of blocks, so that one TMA load brings them.
template <int kGroups, int kBlocks>
__device__ SmemDescriptor<false> columns(const SwizzledMatrix<8> (&groups)[kGroups][kBlocks],
                                         unsigned k) {
  const unsigned offset = k / 64 * sizeof(**groups) + k % 64 * 2;
  return {detail::advance(detail::encode(groups, 16, sizeof(*groups), true), offset)};
}

template <int kGroups, int kBlocks>
__device__ SmemDescriptor<true> rows(const SwizzledMatrix<8> (&groups)[kGroups][kBlocks],
                                     unsigned k, unsigned first_column = 0) {
  const unsigned offset = k / 8 * sizeof(*groups) + first_column / 64 * sizeof(**groups);
  return {detail::advance(detail::encode(groups, sizeof(**groups), sizeof(*groups), true), offset)};
}

// An operand of 128 bytes along k in TMA's 128-byte swizzle, which feeds kSlices MMAs. With
// kTransposed, each 64 of its rows are the columns of a SwizzledMatrix<64>.
template <bool kTransposed>
class SmemTile {
 public:
  static constexpr int kSlices = 4;

  __device__ explicit SmemTile(const void* start)
      : descriptor_(
            detail::encode(start, kTransposed ? sizeof(SwizzledMatrix<64>) : 16, 1024, true)) {}

  // The like of it, so many bytes on.
  __device__ SmemTile operator+(int bytes) const {
    SmemTile moved = *this;
    moved.descriptor_ = detail::advance(descriptor_, bytes);
    return moved;
  }

  __device__ SmemDescriptor<kTransposed> operator[](int slice) const {
    return {detail::advance(descriptor_, slice * (kTransposed ? kFragmentSize * 128 : 32))};
  }

 private:
  std::uint64_t descriptor_;
};

}  // namespace merganser::device::wgmma
