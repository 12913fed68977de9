#pragma once

#include "attention/dense/hopper/forward/block.cuh"
#include "attention/logits.cuh"
#include "device/global_rows.cuh"
#include "device/turns.cuh"
#include "device/wgmma_blocks.cuh"
#include "device/wgmma_registers.cuh"

namespace merganser::attention::dense::hopper::forward {

namespace wgmma = device::wgmma;
using device::kTile;
using device::Tile;

// A warp of the warpgroups that multiply. In each step it starts the scores of this step's keys and
// the product of the last step's weights with their values, and then does the softmax while those
// and the other warpgroups' products run. The chain goes on unbroken from one task to the next.
template <typename T, Shape kShape>
class Consumer {
  using B = Block<kShape>;

 public:
  __device__ Consumer(const Parameters& parameters, B::Shared& shared, int warp)
      : p_(parameters),
        shared_(shared),
        warp_(warp),
        peer_(device::uniform(static_cast<int>(~blockIdx.x) & parameters.paired)),
        keys_(shared.k_signals),
        values_(shared.v_signals) {}

  __device__ __forceinline__ void run() {
    typename B::Tasks::Cursor inbox(shared_.tasks);
    turns().start();
    const Task* finished = nullptr;
    bool has_sums = false;
#pragma unroll 1
    for (device::Lap lap;; lap = lap.next()) {
      const Task& task = inbox.receive();
      const int steps = device::uniform(task.steps);
      take_queries(lap);

      start_products(has_sums);
      const RowValues factors = finished ? finish_softmax(*finished) : RowValues{};
      const Step step = take_scores(steps == 1);
      softmax_ = {};
      if (steps > 0) raise_maxima(task, step);
      softmax_.exponentiate(scores_, p_.unit, true);
      take_sums();
      if (finished) store(*finished, factors);
      if (steps == 0) return;

#pragma unroll 1
      for (int index = 1; index < steps; ++index) next_step(task, index > 1, index + 1 == steps);
      has_sums = steps > 1;
      finished = &task;
    }
  }

 private:
  static constexpr int kKeyTiles = kShape.keys / kTile;
  static constexpr int kDepthTiles = kShape.head_size / kTile;
  static constexpr int kValueTiles = kShape.value_size / kTile;

  [[nodiscard]] __device__ int group() const { return warp_ / kGroupWarps; }
  [[nodiscard]] __device__ int first_row(const Task& task) const {
    return task.band.queries.begin + warp_ * kTile;
  }

  // Warpgroups start their products in turn, which keeps their softmaxes apart.
  [[nodiscard]] __device__ auto turns() const { return device::Turns<kShape.groups>(group()); }

  template <typename Cursor>
  __device__ void release(Cursor& ring) const {
    // Predicated: a branch on the lane would cost the loop up to a tenth of its speed.
    const int lane = device::lane_index();
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            device::shared_address(&ring->emptied)),
        "r"(lane)
        : "memory");
    ring->emptied.arrive_in_block_if(lane < p_.paired, peer_);
    ring.advance();
  }

  __device__ __forceinline__ void take_queries(device::Lap lap) {
    shared_.q_signals[group()].filled.wait(lap);
    if constexpr (kShape.holds_queries) {
#pragma unroll
      for (int i = 0; i < kDepthTiles; ++i) {
        queries_[i] = device::load_tile<T>(
            shared_.q[group()][i / 4].lane_address(warp_ % kGroupWarps * kTile, i % 4 * kTile));
      }
      shared_.q_signals[group()].emptied.signal();
    }
  }

  __device__ __forceinline__ void start_products(bool has_sums) {
    keys_->filled.wait(keys_.lap());
    turns().await();
    if constexpr (kShape.holds_queries) {
      wgmma::begin(queries_);
    } else {
      wgmma::begin();
    }
    const auto scores = [&](int i) -> Tile& { return scores_[i]; };
#pragma unroll
    for (int i = 0; i < kDepthTiles; ++i) {
      const auto keys = wgmma::columns(shared_.k[keys_.index()], i * kTile);
      if constexpr (kShape.holds_queries) {
        wgmma::multiply<T, kShape.keys>(scores, queries_[i], keys, i > 0);
      } else {
        wgmma::multiply<T, kShape.keys>(scores, wgmma::columns(shared_.q[group()], i * kTile), keys,
                                        i > 0);
      }
    }
    wgmma::commit();

    values_->filled.wait(values_.lap());
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      wgmma::multiply<T, kShape.value_size>([&](int j) -> Tile& { return sums_[j]; }, weights_[i],
                                            wgmma::rows(shared_.v[values_.index()], i * kTile),
                                            has_sums || i > 0);
    }
    wgmma::commit();
    turns().pass();
  }

  __device__ __forceinline__ Step take_scores(bool is_last) {
    // Read by the lane that releases the stage, so that the release covers it.
    const Step read = device::lane_index() == 0 ? shared_.steps[keys_.index()] : Step{};
    const Step step{device::uniform(read.first_key), device::uniform(read.bitmap)};
    wgmma::wait<1>(scores_);
    release(keys_);
    if (!kShape.holds_queries && is_last) shared_.q_signals[group()].emptied.signal();
    return step;
  }

  // Only now are the registers of the last weights free for the next.
  __device__ __forceinline__ void take_sums() {
#pragma unroll
    for (Tile& tile : scores_) device::pin(tile);
    wgmma::wait<0>(sums_);
    release(values_);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      weights_[i] = device::pack<T>(scores_[i]);
      device::pin(weights_[i]);
    }
  }

  // Leaves logits less their maxima in place of the scores.
  __device__ __forceinline__ RowValues raise_maxima(const Task& task, Step step) {
    const ForwardProblem& problem = p_.problem;
    to_logits<Rows::queries, kShape.general>(
        scores_, problem.scoring, problem.masks, task.band,
        {task.batch, task.head, first_row(task), step.first_key,
         kShape.general ? step.bitmap : BlockMask::kFull});
    const RowValues factors = softmax_.raise_maxima(scores_, p_.unit);
    softmax_.subtract_maxima(scores_);
    return factors;
  }

  __device__ __forceinline__ void next_step(const Task& task, bool has_sums, bool is_last) {
    start_products(has_sums);
    const Step step = take_scores(is_last);
    const bool raises = softmax_.is_outgrown_by(scores_, p_.unit, step.bitmap != Step::kUnmasked);
    RowValues factors{};
    if (raises) [[unlikely]]
      factors = raise_maxima(task, step);
    softmax_.exponentiate(scores_, p_.unit, raises);
    take_sums();
    if (raises) [[unlikely]] {
      scale_rows(sums_, factors);
#pragma unroll
      for (Tile& tile : sums_) device::pin(tile);
    }
  }

  __device__ __forceinline__ RowValues finish_softmax(const Task& task) const {
    const ForwardProblem& problem = p_.problem;
    const auto result = softmax_.finish(p_.unit, sink_of(problem.scoring, task.band, task.head));
    const RowValues& lse = result.lse;
    const int half = device::lane_index() % 4;
    const int row = first_row(task) + device::tile_row(half);
    if (problem.lse && half < 2 && task.own.contains(row))
      *problem.lse.template at<float>(task.batch, task.head, row) = half == 0 ? lse.x[0] : lse.x[1];
    return result.factors;
  }

  __device__ __forceinline__ void store(const Task& task, RowValues factors) {
    const View<4>& out = p_.problem.out;
    scale_rows(sums_, factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row(task) + device::tile_row(half);
      device::store_row<T>(sums_, half, out.at<T>(task.batch, row, task.head),
                           task.own.contains(row) ? p_.problem.value_size : 0);
    }
  }

  const Parameters& p_;
  B::Shared& shared_;
  int warp_;
  int peer_;  // the other block of a pair
  B::Keys::Cursor keys_;
  B::Values::Cursor values_;
  OnlineSoftmax softmax_;
  device::PackedTile<T> queries_[kShape.holds_queries ? kDepthTiles : 1];
  Tile scores_[kKeyTiles]{};
  device::PackedTile<T> weights_[kKeyTiles]{};
  Tile sums_[kValueTiles]{};
};

}  // namespace merganser::attention::dense::hopper::forward
