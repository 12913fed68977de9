#pragma once

#include "attention/dense_backward/sm90/config.cuh"

// The three forms of MMA. Each call commits a group of its own.
namespace merganser::attention::dense_backward::sm90 {

template <int kFragments>
__device__ auto fragments_of(AccFragment (&fragments)[kFragments]) {
  return [&](int i) -> AccFragment& { return fragments[i]; };
}

// Or the compiler would keep the descriptor of every product in a register of its own.
template <typename Matrix>
__device__ const Matrix* pinned(const Matrix* blocks, unsigned offset = 0) {
  std::uint32_t address = device::shared_address(blocks) + offset;
  device::pin(address);
  return device::shared_pointer<const Matrix>(address);
}

// acc = (64 rows of owned, from `first_row` on) streamed^T
template <typename T, int kOwned, int kStep, int kBlocks>
__device__ __forceinline__ void issue_abt(
    AccFragment (&acc)[kStep / kFragmentSize], const device::SwizzledMatrix<kOwned>* owned,
    int first_row, const device::SwizzledMatrix<kStep> (&streamed)[kBlocks]) {
  const auto* left = pinned(owned, first_row * sizeof(device::SwizzledMatrix<1>));
  wgmma::fence();
#pragma unroll
  for (int k = 0; k < kBlocks * kBlockColumns; k += kFragmentSize) {
    wgmma::mma<T, kStep>(fragments_of(acc), wgmma::columns(left, k), wgmma::columns(streamed, k),
                         k > 0);
  }
  wgmma::commit();
}

// acc += a streamed
template <typename T, int kFragments, int kStep>
__device__ __forceinline__ void issue_ab(AccFragment (&acc)[kFragments],
                                         device::OperandFragment<T> (&a)[kStep / kFragmentSize],
                                         const device::SwizzledMatrix<kStep>* streamed) {
  pin_all(acc);
  wgmma::fence(a);
#pragma unroll
  for (int k = 0; k < kStep; k += kFragmentSize) {
    wgmma::mma<T, kFragments * kFragmentSize>(fragments_of(acc), a[k / kFragmentSize],
                                              wgmma::rows(streamed, k), true);
  }
  wgmma::commit();
}

// acc = grad_scores^T keys
template <typename T, int kKeys>
__device__ __forceinline__ void issue_atb(AccFragment (&acc)[kBlockColumns / kFragmentSize],
                                          const device::SwizzledMatrix<kKeys>* grad_scores,
                                          const device::SwizzledMatrix<kKeys>* keys) {
  const auto* left = pinned(grad_scores);
  const auto* right = pinned(keys);
  wgmma::fence();
#pragma unroll
  for (int key = 0; key < kKeys; key += kFragmentSize) {
    wgmma::mma<T, kBlockColumns>(fragments_of(acc), wgmma::rows(left, key), wgmma::rows(right, key),
                                 key > 0);
  }
  wgmma::commit();
}

}  // namespace merganser::attention::dense_backward::sm90
