#pragma once

#include "attention/dense/hopper/backward/block.cuh"
#include "device/wgmma_blocks.cuh"
#include "device/wgmma_registers.cuh"

// The three forms of product. Each call starts a group of its own.
namespace merganser::attention::dense::hopper::backward {

namespace wgmma = device::wgmma;

template <typename Tile, int kTiles>
__device__ __forceinline__ void pin_all(Tile (&tiles)[kTiles]) {
#pragma unroll
  for (Tile& tile : tiles) device::pin(tile);
}

template <int kTiles>
__device__ auto each(device::Tile (&tiles)[kTiles]) {
  return [&](int i) -> device::Tile& { return tiles[i]; };
}

// Or the compiler would keep the descriptor of every product in a register of its own.
template <typename Matrix>
__device__ const Matrix* pinned(const Matrix* blocks, unsigned offset = 0) {
  std::uint32_t address = device::shared_address(blocks) + offset;
  device::pin(address);
  return device::shared_pointer<const Matrix>(address);
}

// sum = (64 rows of owned, from `first_row` on) streamed^T
template <typename T, int kOwned, int kStep, int kBlocks>
__device__ __forceinline__ void start_outer(
    device::Tile (&sum)[kStep / device::kTile], const device::SwizzledMatrix<kOwned>* owned,
    int first_row, const device::SwizzledMatrix<kStep> (&streamed)[kBlocks]) {
  const auto* left = pinned(owned, first_row * sizeof(device::SwizzledMatrix<1>));
  wgmma::begin();
#pragma unroll
  for (int depth = 0; depth < kBlocks * kBlockColumns; depth += device::kTile) {
    wgmma::multiply<T, kStep>(each(sum), wgmma::columns(left, depth),
                              wgmma::columns(streamed, depth), depth > 0);
  }
  wgmma::commit();
}

// sum += weights streamed
template <typename T, int kTiles, int kStep>
__device__ __forceinline__ void start_sums(device::Tile (&sum)[kTiles],
                                           device::PackedTile<T> (&weights)[kStep / device::kTile],
                                           const device::SwizzledMatrix<kStep>* streamed) {
  pin_all(sum);
  wgmma::begin(weights);
#pragma unroll
  for (int depth = 0; depth < kStep; depth += device::kTile) {
    wgmma::multiply<T, kTiles * device::kTile>(each(sum), weights[depth / device::kTile],
                                               wgmma::rows(streamed, depth), true);
  }
  wgmma::commit();
}

// sum = grad_scores^T keys
template <typename T, int kKeys>
__device__ __forceinline__ void start_grad_q(device::Tile (&sum)[kBlockColumns / device::kTile],
                                             const device::SwizzledMatrix<kKeys>* grad_scores,
                                             const device::SwizzledMatrix<kKeys>* keys) {
  const auto* left = pinned(grad_scores);
  const auto* right = pinned(keys);
  wgmma::begin();
#pragma unroll
  for (int key = 0; key < kKeys; key += device::kTile) {
    wgmma::multiply<T, kBlockColumns>(each(sum), wgmma::rows(left, key), wgmma::rows(right, key),
                                      key > 0);
  }
  wgmma::commit();
}

}  // namespace merganser::attention::dense::hopper::backward
