#pragma once

#include <cmath>

#include "attention/latent/block.cuh"
#include "attention/logits.cuh"
#include "attention/softmax.cuh"
#include "device/wgmma_blocks.cuh"
#include "device/wgmma_registers.cuh"
#include "device/wgmma_row_groups.cuh"

namespace merganser::attention::latent {

// A warp of the warpgroup that holds the queries, and turns each step's keys into weights.
template <typename T>
class Scorer {
 public:
  __device__ Scorer(const Parameters& parameters, Shared& shared, int warp)
      : p_(parameters), shared_(shared), cursor_(shared.signals), warp_(warp) {}

  __device__ __forceinline__ void score(const paged::Piece& piece) {
    Queries queries;
    take_queries(piece, queries);

    int steps = steps_of(piece);  // that are left
    // So many of the last steps have a key that some row does not see.
    const int masked_steps = piece.blocks.begin + steps -
                             max(min(piece.keys.end, last_key(piece, 0) + 1), 0) / kStepKeys;
    const Unit unit = p_.problem.unit;
    OnlineSoftmax softmax;

    // Each step's weights are made while the next step's products run. Before the first there are
    // only masked logits, whose weights nobody gets.
    Scores logits;  // less their rows' maxima
#pragma unroll
    for (auto& tile : logits) tile = device::Tile::from([](int, int) { return -INFINITY; });
    int before = cursor_.index();
#pragma unroll 1
    do {
      Scores scores;
      bool lacks_pages = false;
      multiply(queries, scores, [&](int channel) {
        if (channel == kWeighChannel) {
          lacks_pages = shared_.missing[cursor_.index()].any();
          weigh(softmax, logits, before);
        }
        if (channel == kHandOverChannel && before != cursor_.index())
          shared_.signals[before].weighed.signal();
      });
      const bool plain = p_.problem.scoring().is_plain();
      if (steps <= masked_steps || lacks_pages || !plain) [[unlikely]] {
        if (!plain) scale_scores(scores, p_.problem.scale);
        mask(piece, (piece.blocks.begin + steps_of(piece) - steps) * kStepKeys, scores);
      }
      RowValues corrections{{1, 1}};
      if (softmax.exceeds_maxima(scores, p_.slack)) [[unlikely]]
        corrections = softmax.raise_maxima(scores, unit);
#pragma unroll
      for (int i = 0; i < kStepKeys / kTile; ++i) logits[i] = scores[i];
      softmax.subtract_maxima(logits);
      before = cursor_.index();
      leave(shared_.corrections[before], corrections);
      cursor_.advance();
    } while (--steps > 0);

    weigh(softmax, logits, before);
    const auto result = softmax.finish(unit, piece.request.valid ? -INFINITY : NAN);
    leave(shared_.normalisers[before], result.factors);
    leave(shared_.maxima[before], {{softmax.subtrahend(0), softmax.subtrahend(1)}});
    leave(shared_.totals[before], result.total);
    shared_.signals[before].weighed.signal();
  }

 private:
  using Queries = device::PackedTile<T>[kHeldChannels / kTile];
  using Scores = device::Tile[kStepKeys / kTile];

  // When so many channels of a step have been started, the step before gets its weights, and then
  // goes to the summers. Their products are thus ready to run as this step's end.
  static constexpr int kWeighChannel = 256;
  static constexpr int kHandOverChannel = 384;
  static constexpr int kBarrier = 1;

  // In the piece.
  [[nodiscard]] __device__ int row(int half) const {
    return block_rank(p_) * kBlockRows + warp_ * kTile + device::tile_row(half);
  }

  [[nodiscard]] __device__ int last_key(const paged::Piece& piece, int row) const {
    const auto query = static_cast<int>(p_.problem.by_group.quotient(piece.first_row + row));
    return piece.request.position(query);
  }

  __device__ __forceinline__ void take_queries(const paged::Piece& piece, Queries& queries) {
    static_assert(kQueryStages == 2);
    const StageCursor first = cursor_;
    cursor_.advance();
    const StageCursor second = cursor_;
    cursor_.advance();
    first->filled.wait(first.lap());
    second->filled.wait(second.lap());

    const int lane = device::lane_index();
    const int own_row = warp_ * kTile + lane % kTile;
    const Stage& stage = shared_.stages[own_row < kStageQueries ? first.index() : second.index()];
    const std::uint32_t address =
        device::shared_address(&stage.queries[own_row % kStageQueries][lane / kTile * 8]);
    const bool exists[] = {row(0) < piece.rows, row(1) < piece.rows};
    const auto load = [&](int channel) {
      auto tile = device::load_tile<T>(address + channel * sizeof(T));
#pragma unroll
      for (int i = 0; i < 4; ++i) tile.x[i] = exists[i % 2] ? tile.x[i] : 0;
      return tile;
    };

    device::sync_group(kBarrier, kGroupWarps * kWarpSize);
#pragma unroll
    for (int rest = 0; rest < kLatentKeySize - kHeldChannels; rest += kTile) {
      auto& panel = shared_.query_rest[rest / kPanelColumns];
      device::store_tile(load(kHeldChannels + rest),
                         panel.lane_address(warp_ * kTile, rest % kPanelColumns));
    }
    device::fence_async_proxy();
#pragma unroll
    for (int channel = 0; channel < kHeldChannels; channel += kTile)
      queries[channel / kTile] = load(channel);
    for (StageSignals* signals : {&*first, &*second}) {
      signals->weighed.signal();
      for (int i = 0; i < kSummerWarps / kGroupWarps; ++i) release(p_, *signals);
    }
    // The summers pass these stages by. To the scorers, `weighed` says that query_rest is complete.
    first->weighed.wait(first.lap());
    second->weighed.wait(second.lap());
  }

  // Calls between(channel) after it has started each channel's product.
  template <typename Between>
  __device__ __forceinline__ void multiply(Queries& queries, Scores& scores, Between&& between) {
    namespace wgmma = device::wgmma;
    const auto sum = [&](int i) -> device::Tile& { return scores[i]; };
    const auto& keys = shared_.stages[cursor_.index()].step.keys;
    cursor_->filled.wait(cursor_.lap());
    wgmma::begin(queries);
#pragma unroll
    for (int channel = 0; channel < kLatentKeySize; channel += kTile) {
      if (channel < kHeldChannels) {
        wgmma::multiply<T, kStepKeys>(sum, queries[channel / kTile], wgmma::columns(keys, channel),
                                      channel > 0);
      } else {
        wgmma::multiply<T, kStepKeys>(sum,
                                      wgmma::columns(shared_.query_rest, channel - kHeldChannels),
                                      wgmma::columns(keys, channel), true);
      }
      between(channel);
    }
    wgmma::commit();
    wgmma::wait<0>(scores);
  }

  __device__ __forceinline__ void mask(const paged::Piece& piece, int first_key,
                                       Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int last = last_key(piece, row(half));
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        const int box_key = first_key + i / 2 * kBoxKeys;
        const int key = box_key + device::tile_column(i % 2) - box_shift(box_key, piece.keys.end);
        const int missing = shared_.missing[cursor_.index()].of_box[i / 2];
        if (missing == paged::kBadPage) scores[i / 4](half, i % 4) = NAN;
        if (key < box_key || key > last || missing == paged::kNoPage)
          scores[i / 4](half, i % 4) = -INFINITY;
      }
    }
  }

  __device__ void leave(RowFactors& factors, RowValues values) const {
    const int lane = device::lane_index();
    if (lane % 4 == 0) factors[warp_][lane / 4] = {values.x[0], values.x[1]};
  }

  __device__ __forceinline__ void weigh(OnlineSoftmax& softmax, Scores& logits, int stage) const {
    softmax.exponentiate(logits, p_.problem.unit, true);
    const auto weights = shared_.stages[stage].step.weights();
#pragma unroll
    for (int i = 0; i < kStepKeys / kTile; ++i)
      device::store_tile(device::pack<T>(logits[i]),
                         weights.lane_address(warp_ * kTile, i * kTile));
  }

  const Parameters& p_;
  Shared& shared_;
  StageCursor cursor_;
  int warp_;
};

}  // namespace merganser::attention::latent
