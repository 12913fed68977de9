#pragma once

#include "device/smem_tile.cuh"
#include "gemm/epilogue/strip.cuh"

namespace merganser::matmul {

// Shared memory for a strip of 16-bit elements, or for one of its fragments in float32: 16 rows of
// 64 bytes, in TMA's 64-byte swizzle.
struct alignas(1024) StagingBuffer {
  static constexpr int kRowBytes = 64;
  char bytes[Strip::kRows * kRowBytes];
};

// A warp's moves to and from the buffer at a shared address.
namespace staging {

__device__ inline int offset(unsigned row, unsigned byte) {
  return row * StagingBuffer::kRowBytes + (byte ^ (row / 2 % 4 * 16));
}

// Where this lane points for one of the strip's fragments.
__device__ inline std::uint32_t fragment_address(std::uint32_t buffer, int fragment) {
  const unsigned lane = device::lane_index();
  return buffer + offset(lane % 16, lane / 16 * 16 + fragment * 32);
}

template <typename T, bool kHasStoreMatrix>
__device__ void stage(const Strip& strip, std::uint32_t buffer) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto fragment = device::pack<T>(strip.fragments[i]);
    if constexpr (kHasStoreMatrix) {
      device::stmatrix(fragment, fragment_address(buffer, i));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Strip::Index first{j % 2, 4 * i + j / 2 * 2};
        *device::shared_pointer<std::uint32_t>(buffer + offset(first.row(), 2 * first.column())) =
            fragment.x[j];
      }
    }
  }
}

// Into one of two neighbouring buffers, or if they are `joined`, into one side of the
// SwizzledMatrix that they make.
template <typename T>
__device__ void stage_in_pair(const Strip& strip, std::uint32_t pair, int side, bool joined) {
  auto& matrix = *device::shared_pointer<device::SwizzledMatrix<Strip::kRows>>(pair);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    device::stmatrix(device::pack<T>(strip.fragments[i]),
                     joined ? matrix.lane_address(0, side * Strip::kColumns + i * kFragmentSize)
                            : fragment_address(pair + side * sizeof(StagingBuffer), i));
  }
}

template <typename T>
__device__ Strip unstage(std::uint32_t buffer) {
  return {{device::unpack(device::ldmatrix<T>(fragment_address(buffer, 0))),
           device::unpack(device::ldmatrix<T>(fragment_address(buffer, 1)))}};
}

// Where a float32 element in an even column is staged, with the next.
__device__ inline float2& staged_pair(Strip::Index i, std::uint32_t left, std::uint32_t right) {
  return *device::shared_pointer<float2>((i.slot < 4 ? left : right) +
                                         offset(i.row(), 4 * device::fragment_column(i.slot % 4)));
}

__device__ inline void stage_floats(const Strip& strip, std::uint32_t left, std::uint32_t right) {
  Strip::for_each([&](Strip::Index i) {
    if (i.slot % 2 == 0) staged_pair(i, left, right) = {strip[i], strip[{i.half, i.slot + 1}]};
  });
}

__device__ inline Strip unstage_floats(std::uint32_t left, std::uint32_t right) {
  return Strip::from([&](Strip::Index i) {
    const float2 pair = staged_pair({i.half, i.slot / 2 * 2}, left, right);
    return i.slot % 2 == 0 ? pair.x : pair.y;
  });
}

// Calls visit(shared, global) for the lane's 16-byte vectors of aligned rows.
template <typename Byte, typename Visit>
__device__ void for_each_vector(std::uint32_t buffer, Byte* corner, std::int64_t row_pitch,
                                int rows, int row_bytes, Visit&& visit) {
  const int byte = device::lane_index() % 4 * 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = device::fragment_row(half);
    if (row < rows && byte < row_bytes)
      visit(buffer + offset(row, byte), corner + row * row_pitch + byte);
  }
}

// Calls sixteen(shared, global) for each 16 bytes if the rows allow that, and else two(shared,
// global) for each 2.
template <typename Sixteen, typename Two>
__device__ void traverse(std::uint32_t buffer, const Matrix& matrix, const Place& at,
                         Sixteen&& sixteen, Two&& two) {
  const int size = matrix.dtype == DType::float32 ? 4 : 2;
  const std::int64_t row_pitch = matrix.stride[kRowAxis] * size;
  const int row_bytes = at.columns * size;
  char* const corner = at.address_in(matrix, 0, 0);
  if (matrix.stride[kColumnAxis] == 1 &&
      (reinterpret_cast<std::uintptr_t>(corner) | row_pitch | row_bytes) % 16 == 0)
    return for_each_vector(buffer, corner, row_pitch, at.rows, row_bytes, sixteen);
  const int byte = 2 * device::lane_index();
  char* address = corner + (byte & -size) * matrix.stride[kColumnAxis] + (byte & (size - 1));
#pragma unroll 1
  for (int row = 0; row < at.rows && byte < row_bytes; ++row, address += row_pitch)
    two(*device::shared_pointer<std::uint16_t>(buffer + offset(row, byte)),
        *reinterpret_cast<std::uint16_t*>(address));
}

}  // namespace staging
}  // namespace merganser::matmul
