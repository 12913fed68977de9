#pragma once

#include "attention/common/logits.cuh"
#include "attention/dense/sm90/config.cuh"
#include "device/fragment_store.cuh"

namespace merganser::attention::dense::sm90 {

// A warp of the consumer warpgroups. In step i it issues QK for block i and PV for block i - 1, and
// runs the softmax of block i under that PV and the other warpgroups' MMAs. The software pipeline
// runs on unbroken from one work tile into the next.
template <typename T, Shape kShape>
class Consumer {
  using C = Config<kShape>;

 public:
  __device__ Consumer(const Parameters& parameters, C::SharedStorage& shared, int warp)
      : p_(parameters),
        shared_(shared),
        warp_(warp),
        peer_(device::uniform(static_cast<int>(~blockIdx.x) & parameters.paired)),
        k_state_(shared.k_pipeline),
        v_state_(shared.v_pipeline) {}

  __device__ __forceinline__ void run() {
    typename C::WorkQueue::Cursor reader(shared_.work_queue);
    ping_pong().start();
    const WorkTile* previous = nullptr;
    bool accumulate = false;
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      const WorkTile& work = reader.pop();
      const int steps = device::uniform(work.steps);
      wait_q(phase);

      issue_qk_and_pv(accumulate);
      const RowValues factors = previous ? finish_softmax(*previous) : RowValues{};
      const Step step = wait_qk(steps == 1);
      softmax_ = {};
      if (steps > 0) raise_maxima(work, step);
      softmax_.exponentiate(scores_, p_.unit, true);
      wait_pv();
      if (previous) epilogue(*previous, factors);
      if (steps == 0) return;

#pragma unroll 1
      for (int index = 1; index < steps; ++index) next_step(work, index > 1, index + 1 == steps);
      accumulate = steps > 1;
      previous = &work;
    }
  }

 private:
  static constexpr int kKeyFragments = kShape.keys / kFragmentSize;
  static constexpr int kHeadFragments = kShape.head_size / kFragmentSize;
  static constexpr int kValueFragments = kShape.value_size / kFragmentSize;

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
  [[nodiscard]] __device__ int first_row(const WorkTile& work) const {
    return work.band.queries.begin + warp_ * kFragmentSize;
  }

  // One warpgroup's softmax overlaps another's MMAs.
  [[nodiscard]] __device__ auto ping_pong() const {
    return device::PingPongBarrier<kShape.warpgroups>(warpgroup());
  }

  template <typename State>
  __device__ void release(State& state) const {
    const int lane = device::lane_index();
    state->empty.arrive_if(lane == 0);
    state->empty.arrive_remote_if(lane < p_.paired, peer_);
    state.advance();
  }

  __device__ __forceinline__ void wait_q(device::Phase phase) {
    shared_.q_pipeline[warpgroup()].consumer_wait(phase);
    if constexpr (kShape.q_in_registers) {
#pragma unroll
      for (int i = 0; i < kHeadFragments; ++i) {
        queries_[i] = device::ldmatrix<T>(shared_.q[warpgroup()][i / 4].lane_address(
            warp_ % kWarpgroupWarps * kFragmentSize, i % 4 * kFragmentSize));
      }
      shared_.q_pipeline[warpgroup()].empty.arrive();
    }
  }

  __device__ __forceinline__ void issue_qk_and_pv(bool accumulate) {
    k_state_.consumer_wait();
    ping_pong().wait();
    if constexpr (kShape.q_in_registers) {
      wgmma::fence(queries_);
    } else {
      wgmma::fence();
    }
    const auto scores = [&](int i) -> AccFragment& { return scores_[i]; };
#pragma unroll
    for (int i = 0; i < kHeadFragments; ++i) {
      const auto keys = wgmma::columns(shared_.k[k_state_.index()], i * kFragmentSize);
      if constexpr (kShape.q_in_registers) {
        wgmma::mma<T, kShape.keys>(scores, queries_[i], keys, i > 0);
      } else {
        wgmma::mma<T, kShape.keys>(
            scores, wgmma::columns(shared_.q[warpgroup()], i * kFragmentSize), keys, i > 0);
      }
    }
    wgmma::commit();

    v_state_.consumer_wait();
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      wgmma::mma<T, kShape.value_size>([&](int j) -> AccFragment& { return acc_[j]; }, probs_[i],
                                       wgmma::rows(shared_.v[v_state_.index()], i * kFragmentSize),
                                       accumulate || i > 0);
    }
    wgmma::commit();
    ping_pong().arrive();
  }

  __device__ __forceinline__ Step wait_qk(bool is_last) {
    // Read by the lane that releases the stage, so that the release covers it.
    const Step read = device::lane_index() == 0 ? shared_.steps[k_state_.index()] : Step{};
    const Step step{device::uniform(read.first_key), device::uniform(read.bitmap)};
    wgmma::wait<1>(scores_);
    release(k_state_);
    if (!kShape.q_in_registers && is_last) shared_.q_pipeline[warpgroup()].empty.arrive();
    return step;
  }

  // Only now are the registers of the last block's probs free for the next.
  __device__ __forceinline__ void wait_pv() {
    pin_all(scores_);
    wgmma::wait<0>(acc_);
    release(v_state_);
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      probs_[i] = device::pack<T>(scores_[i]);
      device::pin(probs_[i]);
    }
  }

  // A step with a bitmap or extras mostly is.
  __device__ static bool inside_band(const WorkTile& work, Step step) {
    const Range seen = work.band.keys_of_all(work.band.queries);
    return device::uniform(seen.begin <= step.first_key &&
                           step.first_key + kShape.keys <= seen.end) != 0;
  }

  // Leaves logits less their maxima in place of the scores.
  __device__ __forceinline__ RowValues raise_maxima(const WorkTile& work, Step step) {
    const ForwardProblem& problem = p_.problem;
    to_logits<Rows::queries, kShape.general, true>(
        scores_, problem.scoring, problem.masks, work.band,
        {work.batch, work.head, first_row(work), step.first_key,
         kShape.general ? step.bitmap : BlockMask::kFull,
         kShape.general && inside_band(work, step)});
    const RowValues factors = softmax_.raise_maxima(scores_, p_.unit);
    softmax_.subtract_maxima(scores_);
    return factors;
  }

  __device__ __forceinline__ void next_step(const WorkTile& work, bool accumulate, bool is_last) {
    issue_qk_and_pv(accumulate);
    const Step step = wait_qk(is_last);
    const bool rescales = softmax_.needs_rescale(scores_, p_.unit, step.bitmap != Step::kUnmasked);
    RowValues factors{};
    RowValues offsets = softmax_.fused_offsets(p_.unit);
    if (rescales) [[unlikely]] {
      factors = raise_maxima(work, step);
      offsets = {};
    }
    softmax_.exponentiate(scores_, p_.unit, offsets);
    wait_pv();
    if (rescales) [[unlikely]] {
      scale_rows(acc_, factors);
      pin_all(acc_);
    }
  }

  __device__ __forceinline__ RowValues finish_softmax(const WorkTile& work) const {
    const ForwardProblem& problem = p_.problem;
    const auto result = softmax_.finish(p_.unit, sink_of(problem.scoring, work.band, work.head));
    const RowValues& lse = result.lse;
    const int half = device::lane_index() % 4;
    const int row = first_row(work) + device::fragment_row(half);
    if (problem.lse && half < 2 && work.own.contains(row))
      *problem.lse.template at<float>(work.batch, work.head, row) = half == 0 ? lse.x[0] : lse.x[1];
    return result.factors;
  }

  __device__ __forceinline__ void epilogue(const WorkTile& work, RowValues factors) {
    const View<4>& out = p_.problem.out;
    scale_rows(acc_, factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row(work) + device::fragment_row(half);
      device::store_row<T>(acc_, half, out.at<T>(work.batch, row, work.head),
                           work.own.contains(row) ? p_.problem.value_size : 0);
    }
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int warp_;
  int peer_;  // the other block of a pair
  C::Pipeline::State k_state_;
  C::Pipeline::State v_state_;
  OnlineSoftmax softmax_;
  device::OperandFragment<T> queries_[kShape.q_in_registers ? kHeadFragments : 1];
  AccFragment scores_[kKeyFragments]{};
  device::OperandFragment<T> probs_[kKeyFragments]{};
  AccFragment acc_[kValueFragments]{};
};

}  // namespace merganser::attention::dense::sm90
