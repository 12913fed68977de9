#pragma once

#include "attention/dense/hopper/backward/output.cuh"
#include "attention/dense/hopper/backward/products.cuh"
#include "device/bulk_copy.cuh"

namespace merganser::attention::dense::hopper::backward {

// A warp's part in the fused pass: it adds grad_scores^T k to the float32 sums of grad_q. That
// needs the grad_scores of both warpgroups, so it lags by a step, and neither waits for the other.
//
// A step's grad_q is in blocks of 64 x 64: two, one above the other, or two or three side by side.
// Each warpgroup has one, and they take the third in turn.
template <typename B>
class QuerySums {
 public:
  using Sums = device::Tile[kFragmentTiles];

  __device__ QuerySums(Fragment* sums, int warp) : sums_(sums), warp_(warp) {}

  // Starts the product of the step before, and stores this step's grad_scores. In a job's first
  // step the result is of no use, but a branch would cost more.
  __device__ __forceinline__ void start(
      Sums& sums, const device::PackedTile<typename B::T> (&grad_scores)[B::kTiles]) const {
    shared().grad_scores_stored.wait(lap_.previous());
    multiply(sums, group());
    auto* blocks = shared().resident.grad_scores[lap_.parity];
#pragma unroll
    for (int t = 0; t < B::kTiles; ++t) {
      device::store_tile(grad_scores[t],
                         blocks[t / kFragmentTiles].lane_address(
                             warp_ * device::kTile, t % kFragmentTiles * device::kTile));
    }
  }

  // Once the product has been waited for.
  __device__ __forceinline__ void add(Sums& sums) const { add(sums, group()); }

  // After `add`, whose fence also covers grad_scores. With three blocks, no product may be running.
  // The signal also tells that the warp has done with the buffer that the next step overwrites.
  __device__ __forceinline__ void end_step(int place) {
    add_third_block();
    shared().grad_scores_stored.signal();
    lap_ = lap_.next();
    place_ = place;
  }

  __device__ __forceinline__ void end_job() {
    shared().grad_scores_stored.wait(lap_.previous());
    multiply_and_add(group());
    add_third_block();
    place_ = kNowhere;
  }

 private:
  static constexpr int kColumnBlocks = B::kHeadSize / kBlockColumns;
  static constexpr int kNowhere = -1;

  __device__ static auto& shared() { return device::shared_storage<typename B::Shared>(); }
  [[nodiscard]] __device__ int group() const { return warp_ / kGroupWarps; }

  __device__ __forceinline__ void multiply(Sums& sums, int block) const {
    const auto* grad_scores = shared().resident.grad_scores[lap_.previous().parity];
    start_grad_q<typename B::T>(sums, grad_scores + (kColumnBlocks == 1 ? block : 0),
                                shared().resident.head() + (kColumnBlocks == 1 ? 0 : block));
  }

  __device__ __forceinline__ void add(Sums& sums, int block) const {
    Fragment& outgoing = shared().resident.grad_q[warp_];
    device::tma::wait_for_store_reads<0>();
    __syncwarp();
    store_fragment(sums, outgoing);
    device::fence_async_proxy();
    __syncwarp();
    if (place_ != kNowhere && device::elect_one()) {
      const int within = kColumnBlocks == 1 ? warp_ : warp_ % kGroupWarps * kColumnBlocks + block;
      device::tma::add_floats(sums_ + (std::int64_t{place_} * B::kTiles * kColumnBlocks + within),
                              &outgoing, sizeof(Fragment));
      device::tma::commit_stores();
    }
  }

  __device__ __forceinline__ void multiply_and_add(int block) const {
    Sums sums;
    multiply(sums, block);
    wgmma::wait<0>(sums);
    add(sums, block);
  }

  __device__ __forceinline__ void add_third_block() const {
    if (kColumnBlocks == 3 && device::uniform(lap_.parity) == group()) multiply_and_add(2);
  }

  Fragment* sums_;
  int warp_;
  int place_ = kNowhere;  // of the step before
  device::Lap lap_;
};

}  // namespace merganser::attention::dense::hopper::backward
