#pragma once

#include <cstdint>

#include "device/tile.cuh"

// The two layouts of 16-bit matrices in shared memory. Both are free of bank conflicts for
// ldmatrix, stmatrix and wgmma.
namespace merganser::device {

// Rows of 64 elements whose 16-byte pieces are permuted by the row: TMA's 128-byte swizzle.
// It must start at a multiple of 1024 bytes.
template <int kRows>
struct SwizzledMatrix {
  static constexpr int kColumns = 64;
  std::uint16_t elements[kRows * kColumns];

  __device__ std::uint16_t* at(unsigned row, unsigned column) {
    return &elements[row * kColumns + (column ^ (row % 8 * 8))];
  }

  // Where this lane points ldmatrix for a tile. The terms stay apart, so that constants fold.
  __device__ std::uint32_t lane_address(unsigned row, unsigned column) {
    const unsigned lane = lane_index();
    const unsigned own = lane % 16 * kColumns + ((lane / 16 ^ lane % 8) * 8);
    return shared_address(elements) + (own * 2 ^ column * 2) + row * kColumns * 2;
  }
};

// Contiguous 8 x 8 "core matrices"; kRowGroupBytes and kColumnGroupBytes part neighbouring ones.
template <int kRowGroupBytes, int kColumnGroupBytes>
struct CoreMatrices {
  static constexpr int kRowStep = kRowGroupBytes;
  static constexpr int kColumnStep = kColumnGroupBytes;
  void* base;

  [[nodiscard]] __device__ std::uint16_t* at(unsigned row, unsigned column) const {
    return reinterpret_cast<std::uint16_t*>(static_cast<char*>(base) + row / 8 * kRowStep +
                                            column / 8 * kColumnStep + row % 8 * 16) +
           column % 8;
  }

  [[nodiscard]] __device__ std::uint32_t lane_address(unsigned row, unsigned column) const {
    const unsigned lane = lane_index();
    return shared_address(at(lane % 16, lane / 16 * 8)) + row / 8 * kRowStep + column / 8 * kColumnStep;
  }
};

// The 16 x 16 tile of `matrix` whose corner is (row, column).
template <typename T, typename Matrix>
__device__ PackedTile<T> load_tile(Matrix&& matrix, unsigned row, unsigned column) {
  PackedTile<T> tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.x[0]), "=r"(tile.x[1]), "=r"(tile.x[2]), "=r"(tile.x[3])
               : "r"(matrix.lane_address(row, column))
               : "memory");
  return tile;
}

// The transpose of that tile.
template <typename T, typename Matrix>
__device__ PackedTile<T> load_tile_transposed(Matrix&& matrix, unsigned row, unsigned column) {
  PackedTile<T> tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.x[0]), "=r"(tile.x[2]), "=r"(tile.x[1]), "=r"(tile.x[3])
               : "r"(matrix.lane_address(row, column))
               : "memory");
  return tile;
}

template <typename T, typename Matrix>
__device__ void store_tile(const PackedTile<T>& tile, Matrix&& matrix, unsigned row, unsigned column) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   matrix.lane_address(row, column)),
               "r"(tile.x[0]), "r"(tile.x[1]), "r"(tile.x[2]), "r"(tile.x[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<std::uint32_t*>(
        matrix.at(row + tile_row(i % 2), column + tile_column(i / 2 * 2))) = tile.x[i];
  }
#endif
}

}  // namespace merganser::device
