#pragma once

#include "attention/paged/partial.cuh"
#include "attention/paged/row_mask.cuh"
#include "attention/paged/sm90/config.cuh"
#include "device/fragment_store.cuh"

namespace merganser::attention::paged::sm90 {

// A warp of the consumer warpgroups. In step i it issues QK for block i and PV for block i - 1, and
// runs the softmax of block i under that PV and the other warpgroup's MMAs.
//
// That is the dense consumer's algorithm, but not its code. The dense one peels a tile's first step
// so as to run on into the next tile. A decoding call is so short that fetching a second copy of
// the step costs it a third of its time, and prefill too is slower so.
template <typename T, int kSize>
class Consumer {
  using C = Config<kSize>;

 public:
  __device__ Consumer(const Parameters& parameters, C::SharedStorage& shared, int warp)
      : p_(parameters), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    WorkQueue::Cursor queue(shared_.work_queue);
    ping_pong().start();
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      const WorkTile& tile = queue.pop();
      const int steps = device::uniform(tile.steps);
      if (steps == 0) return;
      const bool alone = device::uniform(tile.split.rows) <= kWarpgroupRows;
      if (alone && warpgroup() == 1) {
        skip(steps, phase);
      } else {
        attend(tile.split, steps, alone, phase);
      }
    }
  }

 private:
  static constexpr int kKeyFragments = C::kKeys / kFragmentSize;
  static constexpr int kHeadFragments = kSize / kFragmentSize;
  using Scores = AccFragment[kKeyFragments];
  using Probs = device::OperandFragment<T>[kKeyFragments];
  using Acc = AccFragment[kHeadFragments];

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
  [[nodiscard]] __device__ device::StageBarriers<>& q_barriers() const {
    return shared_.q_pipeline[warpgroup()];
  }

  // One warpgroup's softmax overlaps the other's MMAs.
  [[nodiscard]] __device__ auto ping_pong() const {
    return device::PingPongBarrier<2>(warpgroup());
  }

  // Waits for the next stage, and returns its index.
  __device__ int wait_stage() {
    const int index = kv_state_.index;
    shared_.kv_pipeline[index].consumer_wait(kv_state_.phase);
    kv_state_.advance(p_.stages);
    return index;
  }

  __device__ void release(int stage) const { shared_.kv_pipeline[stage].empty.arrive(); }

  // A warpgroup without rows only keeps its place in the pipeline.
  __device__ __forceinline__ void skip(int steps, device::Phase phase) {
    q_barriers().consumer_wait(phase);
    q_barriers().empty.arrive();
#pragma unroll 1
    for (int i = 0; i < 2 * steps; ++i) release(wait_stage());
  }

  __device__ __forceinline__ void attend(const KvSplit& work, int steps, bool alone,
                                         device::Phase phase) {
    const Scoring scoring = p_.problem.scoring();
    const LogitUnit unit = p_.problem.unit;
    const RowMask mask(p_.problem, work, warp_ * kFragmentSize);
    int first_key = work.blocks.begin * C::kKeys;
    OnlineSoftmax softmax;
    Scores scores{};
    Probs probs{};
    Acc acc{};

    q_barriers().consumer_wait(phase);
    int values = 0;

#pragma unroll 1
    for (int step = 0; step < steps; ++step, first_key += C::kKeys) {
      if constexpr (kSize > 128) device::pin(warp_);  // Or Q's descriptors are hoisted, and spill.
      const int keys = wait_stage();
      device::fence_async_proxy();
      if (!alone) ping_pong().wait();
      issue_qk(scores, keys);
      if (step > 0) {
        issue_pv(acc, probs, values);
        if (!alone) ping_pong().arrive();
        wgmma::wait<1>(scores);
      } else {
        if (!alone) ping_pong().arrive();
        wgmma::wait<0>(scores);
      }
      release(keys);
      if (step + 1 == steps) q_barriers().empty.arrive();
      apply_device_scale(scores, p_.problem);
      const bool plain = scoring.is_plain() && mask.sees_all(first_key, C::kKeys);
      const bool rescales = softmax.needs_rescale(scores, unit, !plain);
      RowValues factors{};
      if (rescales) [[unlikely]] {
        mask.to_logits(scores, p_.problem, work, first_key);
        factors = softmax.raise_maxima(scores, unit);
        softmax.subtract_maxima(scores);
      }
      softmax.exponentiate(scores, unit, rescales);
      pin_all(scores);
      // This wait also keeps ptxas from moving the next one up before the exponentials.
      const int next_values = wait_stage();
      wgmma::wait<0>(acc);
      if (step > 0) release(values);
      values = next_values;
      pack_probs(probs, scores);
      if (rescales) [[unlikely]] {
        scale_rows(acc, factors);
        pin_all(acc);
      }
    }

    device::fence_async_proxy();
    issue_pv(acc, probs, values);
    const OnlineSoftmax::Result result =
        softmax.finish(unit, sinks_of(p_.problem, work, warp_ * kFragmentSize));
    wgmma::wait<0>(acc);
    release(values);
    epilogue(work, acc, softmax, result);
  }

  __device__ __forceinline__ static void pack_probs(Probs& probs, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      probs[i] = device::pack<T>(scores[i]);
      device::pin(probs[i]);
    }
  }

  __device__ __forceinline__ void issue_qk(Scores& scores, int stage) const {
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kHeadFragments; ++i) {
      wgmma::mma<T, C::kKeys>(
          [&](int j) -> AccFragment& { return scores[j]; },
          wgmma::columns(shared_.queries, i * kFragmentSize, warpgroup() * kWarpgroupRows),
          wgmma::columns(shared_.kv[stage], i * kFragmentSize), i > 0);
    }
    wgmma::commit();
  }

  __device__ __forceinline__ void issue_pv(Acc& acc, const Probs& probs, int stage) const {
    pin_all(acc);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      wgmma::mma<T, kSize>([&](int j) -> AccFragment& { return acc[j]; }, probs[i],
                           wgmma::rows(shared_.kv[stage], i * kFragmentSize), true);
    }
    wgmma::commit();
  }

  [[nodiscard]] __device__ int row_of(int half) const {
    return warp_ * kFragmentSize + device::fragment_row(half);
  }

  __device__ __forceinline__ void epilogue(const KvSplit& work, Acc& acc,
                                           const OnlineSoftmax& softmax,
                                           const OnlineSoftmax::Result& result) const {
    if (warp_ * kFragmentSize >= work.rows) return;
    const float v_scale = p_.problem.v_scale.value();
    // Cold code is slow to fetch, so decoding jumps once and leaves out the half that has no rows.
    const auto for_each_half = [&](auto store) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half > 0 && warp_ * kFragmentSize + kFragmentSize / 2 >= work.rows) break;
        const float factor = result.factors.x[half] * v_scale;
#pragma unroll
        for (int i = 0; i < 4 * kHeadFragments; ++i) acc[i / 4](half, i % 4) *= factor;
        store(half);
      }
    };
    if (work.whole()) {
      for_each_half([&](int half) { store_whole(work, acc, half, result.lse.x[half]); });
    } else {
      for_each_half([&](int half) {
        store_partial(work, acc, half, {softmax.row_max(half), result.total.x[half]});
      });
    }
  }

  __device__ __forceinline__ void store_whole(const KvSplit& work, const Acc& acc, int half,
                                              float lse) const {
    const Problem& problem = p_.problem;
    const bool real = row_of(half) < work.rows;
    const auto [token, head] = work.token_head(problem, row_of(half));
    const int batch = work.request.batch;
    device::store_row<T>(acc, half, problem.out.at<T>(batch, token, head),
                         real ? problem.value_size : 0);
    device::store_if(real && problem.lse && device::fragment_column(0) == 0,
                     problem.lse.at<float>(batch, token, head), __float_as_uint(lse));
  }

  __device__ __forceinline__ void store_partial(const KvSplit& work, Acc& acc, int half,
                                                SoftmaxStats stats) const {
    const int size = p_.problem.value_size;
    const bool real = row_of(half) < work.rows;
    const std::int64_t partial = p_.plan.partial(work, work.split, row_of(half));
    auto* pairs = reinterpret_cast<float2*>(p_.plan.partial_out + partial * size +
                                            device::fragment_column(0));
    carry_sum(acc, half, stats.sum);
#pragma unroll
    for (int i = 0; i < 2 * kHeadFragments; ++i) {
      if (8 * i < (real ? size : 0))
        pairs[4 * i] = {acc[i / 2](half, i % 2 * 2), acc[i / 2](half, i % 2 * 2 + 1)};
    }
    device::store_if(real && device::fragment_column(0) == 0, p_.plan.partial_maxima + partial,
                     __float_as_uint(stats.maximum));
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int warp_;
  KvState kv_state_;
};

}  // namespace merganser::attention::paged::sm90
