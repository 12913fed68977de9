#pragma once

#include "attention/dense_backward/sm90/epilogue.cuh"
#include "attention/dense_backward/sm90/mma.cuh"
#include "device/sm90/tma.cuh"

namespace merganser::attention::dense_backward::sm90 {

// A warp's part in the fused pass: it adds grad_scores^T k to grad_q's float32 accumulator with a
// TMA reduction. That needs the grad_scores of both warpgroups, so it lags by a step, and neither
// waits for the other.
//
// A step's grad_q is in blocks of 64 x 64: two, one above the other, or two or three side by side.
// Each warpgroup has one, and they take the third in turn.
template <typename C>
class GradQAccumulator {
 public:
  using Acc = AccFragment[kTileFragments];

  __device__ GradQAccumulator(AccTile* acc, int warp) : acc_(acc), warp_(warp) {}

  // Issues the MMA of the step before, and stores this step's grad_scores. In a work tile's first
  // step the result is of no use, but a branch would cost more.
  __device__ __forceinline__ void issue(
      Acc& acc, const device::OperandFragment<typename C::T> (&grad_scores)[C::kFragments]) const {
    shared().grad_scores_stored.wait(phase_.previous());
    issue_mma(acc, warpgroup());
    auto* blocks = shared().resident.grad_scores[phase_.parity];
#pragma unroll
    for (int t = 0; t < C::kFragments; ++t) {
      device::stmatrix(grad_scores[t],
                       blocks[t / kTileFragments].lane_address(warp_ * kFragmentSize,
                                                               t % kTileFragments * kFragmentSize));
    }
  }

  // Once the product has been waited for.
  __device__ __forceinline__ void add(Acc& acc) const { add(acc, warpgroup()); }

  // After `add`, whose fence also covers grad_scores. With three blocks, no MMA may be running. The
  // arrival also releases the buffer that the next step overwrites.
  __device__ __forceinline__ void end_step(int block_index) {
    add_third_block();
    shared().grad_scores_stored.arrive();
    phase_ = phase_.next();
    block_index_ = block_index;
  }

  __device__ __forceinline__ void end_work_tile() {
    shared().grad_scores_stored.wait(phase_.previous());
    mma_and_add(warpgroup());
    add_third_block();
    block_index_ = kNoBlock;
  }

 private:
  static constexpr int kColumnBlocks = C::kHeadSize / kBlockColumns;
  static constexpr int kNoBlock = -1;

  __device__ static auto& shared() { return device::shared_storage<typename C::SharedStorage>(); }
  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  __device__ __forceinline__ void issue_mma(Acc& acc, int block) const {
    const auto* grad_scores = shared().resident.grad_scores[phase_.previous().parity];
    issue_atb<typename C::T>(acc, grad_scores + (kColumnBlocks == 1 ? block : 0),
                             shared().resident.qk() + (kColumnBlocks == 1 ? 0 : block));
  }

  __device__ __forceinline__ void add(Acc& acc, int block) const {
    AccTile& outgoing = shared().resident.grad_q[warp_];
    device::tma::wait_for_store_reads<0>();
    __syncwarp();
    store_tile(acc, outgoing);
    device::fence_async_proxy();
    __syncwarp();
    if (block_index_ != kNoBlock && device::elect_one()) {
      const int within =
          kColumnBlocks == 1 ? warp_ : warp_ % kWarpgroupWarps * kColumnBlocks + block;
      device::tma::add_floats(
          acc_ + (std::int64_t{block_index_} * C::kFragments * kColumnBlocks + within), &outgoing,
          sizeof(AccTile));
      device::tma::commit_stores();
    }
  }

  __device__ __forceinline__ void mma_and_add(int block) const {
    Acc acc;
    issue_mma(acc, block);
    wgmma::wait<0>(acc);
    add(acc, block);
  }

  __device__ __forceinline__ void add_third_block() const {
    if (kColumnBlocks == 3 && device::uniform(phase_.parity) == warpgroup()) mma_and_add(2);
  }

  AccTile* acc_;
  int warp_;
  int block_index_ = kNoBlock;  // of the step before
  device::Phase phase_;
};

}  // namespace merganser::attention::dense_backward::sm90
