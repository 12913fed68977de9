#pragma once

#include "attention/latent/block.cuh"
#include "attention/paged/partial.cuh"
#include "attention/softmax.cuh"
#include "device/global_memory.cuh"
#include "device/wgmma_row_groups.cuh"
#include "device/wgmma_shared.cuh"

namespace merganser::attention::latent {

// A warp of the two warpgroups that sum the weighted values, each for half of the channels.
template <typename T>
class Summer {
 public:
  __device__ Summer(const Parameters& parameters, Shared& shared, int warp)
      : p_(parameters),
        shared_(shared),
        cursor_(shared.signals),
        warp_(warp % kGroupWarps),
        first_channel_(warp / kGroupWarps * kChannels) {}

  __device__ __forceinline__ void sum(const paged::Piece& piece) {
    cursor_.advance(kQueryStages);
    Sums sums{};
#pragma unroll 1
    for (int steps = steps_of(piece);; move_on()) {
      cursor_->weighed.wait(cursor_.lap());
      const RowValues corrections = own(shared_.corrections[cursor_.index()]);
      if (__any_sync(device::kAllLanes, corrections.x[0] != 1 || corrections.x[1] != 1))
          [[unlikely]]
        scale_rows(sums, corrections);
      multiply(shared_.stages[cursor_.index()].step, sums);
      if (--steps == 0) break;
    }
    scale_rows(sums, own(shared_.normalisers[cursor_.index()]));
    const RowValues totals = own(shared_.totals[cursor_.index()]);
    write_total(piece, own(shared_.maxima[cursor_.index()]), totals);
    move_on();
    if (piece.whole()) {
      write_out(piece, sums);
    } else {
      paged::carry_sum(sums, 0, totals.x[0]);
      paged::carry_sum(sums, 1, totals.x[1]);
      write_partial(piece, sums);
    }
  }

 private:
  static constexpr int kChannels = kLatentValueSize / 2;
  // ptxas refuses a product whose sums exceed the registers that a thread has at launch.
  static constexpr int kProductChannels = 128;
  using Sums = device::Tile[kChannels / kTile];

  // In the piece.
  [[nodiscard]] __device__ int row(int half) const {
    return block_rank(p_) * kBlockRows + warp_ * kTile + device::tile_row(half);
  }

  [[nodiscard]] __device__ RowValues own(const RowFactors& factors) const {
    const float2 pair = factors[warp_][device::lane_index() / 4];
    return {{pair.x, pair.y}};
  }

  __device__ void move_on() {
    release(p_, *cursor_);
    cursor_.advance();
  }

  __device__ __forceinline__ void multiply(Step& step, Sums& sums) const {
    namespace wgmma = device::wgmma;
#pragma unroll
    for (auto& tile : sums) device::pin(tile);
    device::fence_async_proxy();  // for the weights: the scorers have no time for it
    wgmma::begin();
#pragma unroll
    for (int key = 0; key < kStepKeys; key += kTile) {
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += kProductChannels) {
        wgmma::multiply<T, kProductChannels>(
            [&](int i) -> device::Tile& { return sums[channel / kTile + i]; },
            wgmma::columns(step.weights(), key),
            wgmma::rows(step.keys, key, first_channel_ + channel), true);
      }
    }
    wgmma::commit();
    wgmma::wait<0>(sums);
  }

  __device__ void write_total(const paged::Piece& piece, RowValues maxima, RowValues sums) const {
    const int half = device::lane_index() % 4;
    if (first_channel_ > 0 || half >= 2 || row(half) >= piece.rows) return;
    const paged::RowTotal total{half == 0 ? maxima.x[0] : maxima.x[1],
                                half == 0 ? sums.x[0] : sums.x[1]};
    if (!piece.whole()) {
      p_.plan.partial_maxima[p_.plan.partial(piece, piece.part, row(half))] = total.maximum;
    } else if (p_.problem.lse) {
      const auto [token, head] = piece.place(p_.problem, row(half));
      *p_.problem.lse.at<float>(piece.request.batch, token, head) =
          fmaf(total.maximum, p_.problem.unit.natural, __logf(total.sum));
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

  __device__ __forceinline__ void write_out(const paged::Piece& piece, const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = row(half) < piece.rows;
      const auto [token, head] = piece.place(p_.problem, row(half));
      T* out = p_.problem.out.at<T>(piece.request.batch, token, head) + first_channel_ +
               device::lane_index() % 4 * kVectorWidth;
#pragma unroll
      for (int i = 0; i < kChannels / kTile; i += 2) {
        std::uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const device::Tile& tile = sums[i + j / 2];
          words[j] = device::pack<T>(tile(half, j % 2 * 2), tile(half, j % 2 * 2 + 1));
        }
        // A transposition among four lanes gives each eight channels in a row.
        swap_with_lane(1, words[0], words[1]);
        swap_with_lane(1, words[2], words[3]);
        swap_with_lane(2, words[0], words[2]);
        swap_with_lane(2, words[1], words[3]);
        device::store_if(exists, out + i * kTile, uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  __device__ __forceinline__ void write_partial(const paged::Piece& piece, const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = row(half) < piece.rows;
      const bool odd = device::lane_index() % 2 == 1;
      // Neighbours swap pairs, so that each has four channels in a row.
      float* out = p_.plan.partial_out +
                   p_.plan.partial(piece, piece.part, row(half)) * kLatentValueSize +
                   first_channel_ + (odd ? device::tile_column(2) - 2 : device::tile_column(0));
#pragma unroll
      for (int i = 0; i < kChannels / kTile; ++i) {
        std::uint32_t words[4];
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) words[slot] = __float_as_uint(sums[i](half, slot));
        swap_with_lane(1, words[0], words[2]);
        swap_with_lane(1, words[1], words[3]);
        device::store_if(exists, out + i * kTile, uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  const Parameters& p_;
  Shared& shared_;
  StageCursor cursor_;
  int warp_;  // in its warpgroup
  int first_channel_;
};

}  // namespace merganser::attention::latent
