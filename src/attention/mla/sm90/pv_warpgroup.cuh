#pragma once

#include "attention/common/softmax.cuh"
#include "attention/mla/sm90/config.cuh"
#include "attention/paged/partial.cuh"
#include "device/fragment_store.cuh"

namespace merganser::attention::mla::sm90 {

// A warp of the two warpgroups that accumulate P V, each for half of the channels.
template <typename T>
class PvWarpgroup {
 public:
  __device__ PvWarpgroup(const Parameters& parameters, SharedStorage& shared, int warp)
      : p_(parameters),
        shared_(shared),
        state_(shared.barriers),
        warp_(warp % kWarpgroupWarps),
        first_channel_(warp / kWarpgroupWarps * kChannels) {}

  __device__ __forceinline__ void run(const paged::KvSplit& work) {
    state_.advance(kQueryStages);
    Acc acc{};
#pragma unroll 1
    for (int steps = steps_of(work);; release_and_advance()) {
      state_->probs_full.wait(state_.phase());
      const RowValues corrections = own(shared_.corrections[state_.index()]);
      if (__any_sync(device::kAllLanes, corrections.x[0] != 1 || corrections.x[1] != 1))
          [[unlikely]]
        scale_rows(acc, corrections);
      mma_pv(shared_.stages[state_.index()].step, acc);
      if (--steps == 0) break;
    }
    scale_rows(acc, own(shared_.normalisers[state_.index()]));
    const RowValues totals = own(shared_.totals[state_.index()]);
    write_statistic(work, own(shared_.statistics[state_.index()]));
    release_and_advance();
    if (work.whole()) {
      write_out(work, acc);
    } else {
      paged::carry_sum(acc, 0, totals.x[0]);
      paged::carry_sum(acc, 1, totals.x[1]);
      write_partial(work, acc);
    }
  }

 private:
  static constexpr int kChannels = kLatentValueSize / 2;
  // ptxas refuses a wgmma whose accumulator exceeds the registers that a thread has at launch.
  static constexpr int kMmaChannels = 128;
  using Acc = AccFragment[kChannels / kFragmentSize];

  // In the tile.
  [[nodiscard]] __device__ int row(int half) const {
    return block_rank(p_) * kBlockRows + warp_ * kFragmentSize + device::fragment_row(half);
  }

  [[nodiscard]] __device__ RowValues own(const RowFactors& factors) const {
    const float2 pair = factors[warp_][device::lane_index() / 4];
    return {{pair.x, pair.y}};
  }

  __device__ void release_and_advance() {
    release(p_, *state_);
    state_.advance();
  }

  __device__ __forceinline__ void mma_pv(Step& step, Acc& acc) const {
    pin_all(acc);
    device::fence_async_proxy();  // for the probs: the QK warpgroup has no time for it
    wgmma::fence();
#pragma unroll
    for (int key = 0; key < kStepKeys; key += kFragmentSize) {
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += kMmaChannels) {
        wgmma::mma<T, kMmaChannels>(
            [&](int i) -> AccFragment& { return acc[channel / kFragmentSize + i]; },
            wgmma::columns(step.probs(), key),
            wgmma::rows(step.keys, key, first_channel_ + channel), true);
      }
    }
    wgmma::commit();
    wgmma::wait<0>(acc);
  }

  __device__ void write_statistic(const paged::KvSplit& work, RowValues statistics) const {
    const int half = device::lane_index() % 4;
    if (first_channel_ > 0 || half >= 2 || row(half) >= work.rows) return;
    const float statistic = half == 0 ? statistics.x[0] : statistics.x[1];
    if (!work.whole()) {
      p_.plan.partial_maxima[p_.plan.partial(work, work.split, row(half))] = statistic;
    } else if (p_.problem.lse) {
      const auto [token, head] = work.token_head(p_.problem, row(half));
      *p_.problem.lse.at<float>(work.request.batch, token, head) = statistic;
    }
  }

  // Of two lanes that differ in `bit`, the lower one's `second` changes places with the upper one's
  // `first`.
  __device__ static void swap_with_lane(int bit, std::uint32_t& first, std::uint32_t& second) {
    const bool upper = (device::lane_index() & bit) != 0;
    const std::uint32_t got = __shfl_xor_sync(device::kAllLanes, upper ? first : second, bit);
    first = upper ? got : first;
    second = upper ? second : got;
  }

  __device__ __forceinline__ void write_out(const paged::KvSplit& work, const Acc& acc) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = row(half) < work.rows;
      const auto [token, head] = work.token_head(p_.problem, row(half));
      T* out = p_.problem.out.at<T>(work.request.batch, token, head) + first_channel_ +
               device::lane_index() % 4 * kVectorWidth;
#pragma unroll
      for (int i = 0; i < kChannels / kFragmentSize; i += 2) {
        std::uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const AccFragment& fragment = acc[i + j / 2];
          words[j] = device::pack<T>(fragment(half, j % 2 * 2), fragment(half, j % 2 * 2 + 1));
        }
        // A transposition among four lanes gives each eight channels in a row.
        device::transpose_in_quad(words);
        device::store_if(exists, out + i * kFragmentSize,
                         uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  __device__ __forceinline__ void write_partial(const paged::KvSplit& work, const Acc& acc) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = row(half) < work.rows;
      const bool odd = device::lane_index() % 2 == 1;
      // Neighbours swap pairs, so that each has four channels in a row.
      float* out =
          p_.plan.partial_out + p_.plan.partial(work, work.split, row(half)) * kLatentValueSize +
          first_channel_ + (odd ? device::fragment_column(2) - 2 : device::fragment_column(0));
#pragma unroll
      for (int i = 0; i < kChannels / kFragmentSize; ++i) {
        std::uint32_t words[4];
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) words[slot] = __float_as_uint(acc[i](half, slot));
        swap_with_lane(1, words[0], words[2]);
        swap_with_lane(1, words[1], words[3]);
        device::store_if(exists, out + i * kFragmentSize,
                         uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  const Parameters& p_;
  SharedStorage& shared_;
  State state_;
  int warp_;  // in its warpgroup
  int first_channel_;
};

}  // namespace merganser::attention::mla::sm90
