#pragma once

#include <cstdint>

#include "device/fragment.cuh"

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

  // Where this lane points for the fragment at (row, column). The terms stay apart, so constants
  // fold.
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
    return shared_address(at(lane % 16, lane / 16 * 8)) + row / 8 * kRowStep +
           column / 8 * kColumnStep;
  }
};

// The 16 x 16 fragment at a matrix's lane_address.
template <typename T>
__device__ OperandFragment<T> ldmatrix(std::uint32_t address) {
  OperandFragment<T> fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment.x[0]), "=r"(fragment.x[1]), "=r"(fragment.x[2]), "=r"(fragment.x[3])
               : "r"(address)
               : "memory");
  return fragment;
}

template <typename T>
__device__ OperandFragment<T> ldmatrix_transposed(std::uint32_t address) {
  OperandFragment<T> fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment.x[0]), "=r"(fragment.x[2]), "=r"(fragment.x[1]), "=r"(fragment.x[3])
               : "r"(address)
               : "memory");
  return fragment;
}

template <typename T>
__device__ void stmatrix(const OperandFragment<T>& fragment, std::uint32_t address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment.x[0]), "r"(fragment.x[1]), "r"(fragment.x[2]), "r"(fragment.x[3])
               : "memory");
#else
  __syncwarp();  // Like stmatrix, this acts for the whole warp at once.
  // Lane 8i + r holds the address of row r of quarter i.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t row = __shfl_sync(kAllLanes, address, 8 * i + fragment_row(0));
    shared_pointer<std::uint32_t>(row)[lane_index() % 4] = fragment.x[i];
  }
  __syncwarp();
#endif
}

// For Hopper only.
template <typename T>
__device__ void stmatrix_transposed(const OperandFragment<T>& fragment, std::uint32_t address) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(fragment.x[0]), "r"(fragment.x[2]), "r"(fragment.x[1]), "r"(fragment.x[3])
      : "memory");
}

}  // namespace merganser::device
