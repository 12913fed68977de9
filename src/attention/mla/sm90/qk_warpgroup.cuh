#pragma once

#include <climits>
#include <cmath>

#include "attention/common/logits.cuh"
#include "attention/common/softmax.cuh"
#include "attention/mla/sm90/config.cuh"
#include "attention/paged/row_mask.cuh"

namespace merganser::attention::mla::sm90 {

// A warp of the warpgroup that holds Q, and runs QK and the softmax.
template <typename T, Load kLoad>
class QkWarpgroup {
 public:
  __device__ QkWarpgroup(const Parameters& parameters, SharedStorage& shared, int warp)
      : p_(parameters), shared_(shared), state_(shared.barriers), warp_(warp) {}

  __device__ __forceinline__ void run(const paged::KvSplit& work) {
    Queries queries;
    load_queries(work, queries);

    int steps = steps_of(work);  // that are left
    const Range clear = clear_steps(work, steps);
    const LogitUnit unit = p_.problem.unit;
    OnlineSoftmax softmax;

    // Issue QK for block i; meanwhile run the softmax of block i - 1. Before the first block there
    // are only masked logits, whose probs nobody gets.
    Scores logits;  // less their rows' maxima
#pragma unroll
    for (auto& fragment : logits) fragment = AccFragment::from([](int, int) { return -INFINITY; });
    int previous = state_.index();
#pragma unroll 1
    do {
      Scores scores;
      bool lacks_pages = false;
      mma_qk(queries, scores, [&](int channel) {
        if (channel == kSoftmaxChannel) {
          if constexpr (kLoad == Load::tma) lacks_pages = shared_.missing[state_.index()].any();
          write_probs(softmax, logits, previous);
        }
        if (channel == kArriveChannel && previous != state_.index())
          shared_.barriers[previous].probs_full.arrive();
      });
      if constexpr (kLoad == Load::gather) {
        paged::apply_device_scale(scores, p_.problem);
        lacks_pages = paged::may_lack_keys(scores);
      }
      if (!clear.contains(steps) || lacks_pages || !p_.problem.scoring().is_plain()) [[unlikely]]
        to_logits(work, (work.blocks.begin + steps_of(work) - steps) * kStepKeys, scores);
      RowValues corrections{{1, 1}};
      if (softmax.exceeds_maxima(scores, p_.slack)) [[unlikely]]
        corrections = softmax.raise_maxima(scores, unit);
#pragma unroll
      for (int i = 0; i < kStepKeys / kFragmentSize; ++i) logits[i] = scores[i];
      softmax.subtract_maxima(logits);
      previous = state_.index();
      publish(shared_.corrections[previous], corrections);
      state_.advance();
    } while (--steps > 0);

    write_probs(softmax, logits, previous);
    const auto result = softmax.finish(unit, paged::sinks_of(p_.problem, work, first_row()));
    const float v_scale = p_.problem.v_scale.value();
    publish(shared_.normalisers[previous],
            {{result.factors.x[0] * v_scale, result.factors.x[1] * v_scale}});
    publish(shared_.statistics[previous],
            work.whole() ? result.lse : RowValues{{softmax.row_max(0), softmax.row_max(1)}});
    publish(shared_.totals[previous], result.total);
    shared_.barriers[previous].probs_full.arrive();
  }

 private:
  using Queries = device::OperandFragment<T>[kRegisterChannels / kFragmentSize];
  using Scores = AccFragment[kStepKeys / kFragmentSize];

  // At these channels of block i's QK, write the probs of block i - 1, and then signal the PV
  // warpgroups. Their MMAs are thus ready to run as this QK ends.
  static constexpr int kSoftmaxChannel = 256;
  static constexpr int kArriveChannel = 384;
  static constexpr int kBarrier = 1;

  // Both are in the tile.
  [[nodiscard]] __device__ int first_row() const {
    return block_rank(p_) * kBlockRows + warp_ * kFragmentSize;
  }
  [[nodiscard]] __device__ int row(int half) const {
    return first_row() + device::fragment_row(half);
  }

  // The steps in which every row sees every key, each by the number of steps that are then left.
  [[nodiscard]] __device__ Range clear_steps(const paged::KvSplit& work, int steps) const {
    const int end = work.blocks.begin + steps + 1;
    if constexpr (kLoad == Load::tma) {
      return {end - max(min(work.keys.end, last_key(work, 0) + 1), 0) / kStepKeys, INT_MAX};
    } else {
      const Range seen = paged::RowMask(p_.problem, work, first_row()).seen_by_all();
      return {end - seen.end / kStepKeys, end - ceil_div(seen.begin, kStepKeys)};
    }
  }

  [[nodiscard]] __device__ int last_key(const paged::KvSplit& work, int row) const {
    const auto query = static_cast<int>(p_.problem.by_group.quotient(work.first_row + row));
    return work.request.position(query);
  }

  __device__ __forceinline__ void load_queries(const paged::KvSplit& work, Queries& queries) {
    static_assert(kQueryStages == 2);
    const State first = state_;
    state_.advance();
    const State second = state_;
    state_.advance();
    first->full.wait(first.phase());
    second->full.wait(second.phase());

    const int lane = device::lane_index();
    const int own_row = warp_ * kFragmentSize + lane % kFragmentSize;
    const Stage& stage = shared_.stages[own_row < kStageQueries ? first.index() : second.index()];
    const std::uint32_t address =
        device::shared_address(&stage.queries[own_row % kStageQueries][lane / kFragmentSize * 8]);
    const bool exists[] = {row(0) < work.rows, row(1) < work.rows};
    const auto load = [&](int channel) {
      auto fragment = device::ldmatrix<T>(address + channel * sizeof(T));
      const bool real =
          kLoad == Load::tma || channel < kLatentValueSize || channel < p_.problem.key_size;
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.x[i] = real && exists[i % 2] ? fragment.x[i] : 0;
      return fragment;
    };

    device::named_barrier_sync(kBarrier, kWarpgroupThreads);
#pragma unroll
    for (int rest = 0; rest < kLatentKeySize - kRegisterChannels; rest += kFragmentSize) {
      auto& panel = shared_.q_tail[rest / kPanelColumns];
      device::stmatrix(load(kRegisterChannels + rest),
                       panel.lane_address(warp_ * kFragmentSize, rest % kPanelColumns));
    }
    device::fence_async_proxy();
#pragma unroll
    for (int channel = 0; channel < kRegisterChannels; channel += kFragmentSize)
      queries[channel / kFragmentSize] = load(channel);
    for (StageBarriers* barriers : {&*first, &*second}) {
      barriers->probs_full.arrive();
      for (int i = 0; i < kPvWarps / kWarpgroupWarps; ++i) release(p_, *barriers);
    }
    // The PV warpgroups skip these stages. Here `probs_full` says that q_tail is complete.
    first->probs_full.wait(first.phase());
    second->probs_full.wait(second.phase());
  }

  // Calls between(channel) after it has issued each channel's MMA.
  template <typename Between>
  __device__ __forceinline__ void mma_qk(Queries& queries, Scores& scores, Between&& between) {
    const auto acc = [&](int i) -> AccFragment& { return scores[i]; };
    const auto& keys = shared_.stages[state_.index()].step.keys;
    state_->full.wait(state_.phase());
    if constexpr (kLoad == Load::gather) device::fence_async_proxy();
    wgmma::fence(queries);
#pragma unroll
    for (int channel = 0; channel < kLatentKeySize; channel += kFragmentSize) {
      if (channel < kRegisterChannels) {
        wgmma::mma<T, kStepKeys>(acc, queries[channel / kFragmentSize],
                                 wgmma::columns(keys, channel), channel > 0);
      } else {
        wgmma::mma<T, kStepKeys>(acc, wgmma::columns(shared_.q_tail, channel - kRegisterChannels),
                                 wgmma::columns(keys, channel), true);
      }
      between(channel);
    }
    wgmma::commit();
    wgmma::wait<0>(scores);
  }

  __device__ __forceinline__ void to_logits(const paged::KvSplit& work, int first_key,
                                            Scores& scores) const {
    if constexpr (kLoad == Load::gather) {
      paged::RowMask(p_.problem, work, first_row()).to_logits(scores, p_.problem, work, first_key);
    } else {
      if (!p_.problem.scoring().is_plain()) scale_scores(scores, p_.problem.scale);
      mask_boxes(work, first_key, scores);
    }
  }

  __device__ __forceinline__ void mask_boxes(const paged::KvSplit& work, int first_key,
                                             Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int last = last_key(work, row(half));
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        const int box_key = first_key + i / 2 * kBoxKeys;
        const int key =
            box_key + device::fragment_column(i % 2) - box_shift(box_key, work.keys.end);
        // NOLINTNEXTLINE(bugprone-signed-char-misuse): it holds a negative page number
        const int missing = shared_.missing[state_.index()].of_box[i / 2];
        if (missing == kBadPage) scores[i / 4](half, i % 4) = NAN;
        if (key < box_key || key > last || missing == kNoPage)
          scores[i / 4](half, i % 4) = -INFINITY;
      }
    }
  }

  __device__ void publish(RowFactors& factors, RowValues values) const {
    const int lane = device::lane_index();
    if (lane % 4 == 0) factors[warp_][lane / 4] = {values.x[0], values.x[1]};
  }

  __device__ __forceinline__ void write_probs(OnlineSoftmax& softmax, Scores& logits,
                                              int stage) const {
    softmax.exponentiate(logits, p_.problem.unit, true);
    const auto probs = shared_.stages[stage].step.probs();
#pragma unroll
    for (int i = 0; i < kStepKeys / kFragmentSize; ++i)
      device::stmatrix(device::pack<T>(logits[i]),
                       probs.lane_address(warp_ * kFragmentSize, i * kFragmentSize));
  }

  const Parameters& p_;
  SharedStorage& shared_;
  State state_;
  int warp_;
};

}  // namespace merganser::attention::mla::sm90
