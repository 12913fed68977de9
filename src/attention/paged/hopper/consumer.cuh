#pragma once

#include "attention/paged/hopper/block.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/sight.cuh"
#include "device/global_rows.cuh"
#include "device/turns.cuh"
#include "device/wgmma_blocks.cuh"
#include "device/wgmma_registers.cuh"

namespace merganser::attention::paged::hopper {

namespace wgmma = device::wgmma;
using device::kTile;
using device::Tile;

// A warp of the warpgroups that multiply. In each step it starts the scores of this step's keys and
// the product of the last step's weights with their values, and does the softmax while that and the
// other warpgroup's products run.
template <typename T, int kSize>
class Consumer {
  using B = Block<kSize>;

 public:
  __device__ Consumer(const Parameters& parameters, B::Shared& shared, int warp)
      : p_(parameters), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    TaskCursor tasks(shared_.tasks);
    turns().start();
#pragma unroll 1
    for (device::Lap lap;; lap = lap.next(), tasks.advance()) {
      tasks->planned.wait(tasks.lap());
      const Task& task = *tasks;
      const int steps = device::uniform(task.steps);
      if (steps == 0) return;
      const bool alone = device::uniform(task.piece.rows) <= kGroupRows;
      if (alone && group() == 1) {
        stand_by(steps, lap);
      } else {
        attend(task.piece, steps, alone, lap);
      }
    }
  }

 private:
  static constexpr int kKeyTiles = B::kKeys / kTile;
  static constexpr int kSizeTiles = kSize / kTile;
  using Scores = Tile[kKeyTiles];
  using Weights = device::PackedTile<T>[kKeyTiles];
  using Sums = Tile[kSizeTiles];

  [[nodiscard]] __device__ int group() const { return warp_ / kGroupWarps; }
  [[nodiscard]] __device__ Signal& query_signal() const { return shared_.query_signals[group()]; }

  // Warpgroups start their products in turn, which keeps their softmaxes apart.
  [[nodiscard]] __device__ auto turns() const { return device::Turns<2>(group()); }

  // Waits for the next matrix of the ring, and returns its slot.
  __device__ int take() {
    const int index = slot_.index;
    shared_.signals[index].filled.wait(slot_.lap);
    slot_.advance(p_.slots);
    return index;
  }

  __device__ void release(int slot) const { shared_.signals[slot].emptied.signal(); }

  // A warpgroup without rows only keeps its place in the ring.
  __device__ __forceinline__ void stand_by(int steps, device::Lap lap) {
    query_signal().filled.wait(lap);
    query_signal().emptied.signal();
#pragma unroll 1
    for (int i = 0; i < 2 * steps; ++i) release(take());
  }

  __device__ __forceinline__ void attend(const Piece& piece, int steps, bool alone,
                                         device::Lap lap) {
    const Scoring scoring = p_.problem.scoring();
    const Unit unit = p_.problem.unit;
    const Sight sight(p_.problem, piece, warp_ * kTile);
    int first_key = piece.blocks.begin * B::kKeys;
    OnlineSoftmax softmax;
    Scores scores{};
    Weights weights{};
    Sums sums{};

    query_signal().filled.wait(lap);
    int values = 0;

    // The first step has no code of its own, for cold instructions take longer to fetch than to
    // run.
#pragma unroll 1
    for (int step = 0; step < steps; ++step, first_key += B::kKeys) {
      const int keys = take();
      device::fence_async_proxy();
      if (!alone) turns().await();
      start_scores(scores, keys);
      if (step > 0) {
        start_sums(sums, weights, values);
        if (!alone) turns().pass();
        wgmma::wait<1>(scores);
      } else {
        if (!alone) turns().pass();
        wgmma::wait<0>(scores);
      }
      release(keys);
      if (step + 1 == steps) query_signal().emptied.signal();
      const bool plain = scoring.is_plain() && sight.sees_all(first_key, B::kKeys);
      const bool raises = softmax.is_outgrown_by(scores, unit, !plain);
      RowValues factors{};
      if (raises) [[unlikely]] {
        const bool may_lack_keys = Sight::may_lack_keys(scores);
        sight.to_logits(scores, scoring, first_key);
        if (may_lack_keys) Sight::hide_absent_keys(scores, p_.problem, piece, first_key);
        factors = softmax.raise_maxima(scores, unit);
        softmax.subtract_maxima(scores);
      }
      softmax.exponentiate(scores, unit, raises);
      pin_all(scores);
      // This wait also keeps ptxas from moving the next one up before the exponentials.
      const int next_values = take();
      wgmma::wait<0>(sums);
      if (step > 0) release(values);
      values = next_values;
      round(weights, scores);
      if (raises) [[unlikely]] {
        scale_rows(sums, factors);
        pin_all(sums);
      }
    }

    device::fence_async_proxy();
    start_sums(sums, weights, values);
    const OnlineSoftmax::Result result = softmax.finish(unit, sinks_of(piece));
    wgmma::wait<0>(sums);
    release(values);
    store(piece, sums, softmax, result);
  }

  template <int kTiles>
  __device__ __forceinline__ static void pin_all(Tile (&tiles)[kTiles]) {
#pragma unroll
    for (Tile& tile : tiles) device::pin(tile);
  }

  __device__ __forceinline__ static void round(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      weights[i] = device::pack<T>(scores[i]);
      device::pin(weights[i]);
    }
  }

  __device__ __forceinline__ void start_scores(Scores& scores, int slot) const {
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kSizeTiles; ++i) {
      wgmma::multiply<T, B::kKeys>([&](int j) -> Tile& { return scores[j]; },
                                   wgmma::columns(shared_.queries, i * kTile, group() * kGroupRows),
                                   wgmma::columns(shared_.ring[slot], i * kTile), i > 0);
    }
    wgmma::commit();
  }

  __device__ __forceinline__ void start_sums(Sums& sums, const Weights& weights, int slot) const {
    pin_all(sums);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      wgmma::multiply<T, kSize>([&](int j) -> Tile& { return sums[j]; }, weights[i],
                                wgmma::rows(shared_.ring[slot], i * kTile), true);
    }
    wgmma::commit();
  }

  [[nodiscard]] __device__ int row_of(int half) const {
    return warp_ * kTile + device::tile_row(half);
  }

  // Those of a cut tile are left to merge_pieces.
  [[nodiscard]] __device__ RowValues sinks_of(const Piece& piece) const {
    if (!piece.request.valid) return {{NAN, NAN}};
    if (!piece.whole() || !p_.problem.has_sinks(piece.request)) return {{-INFINITY, -INFINITY}};
    const auto sink = [&](int half) {
      return device::load_float(p_.problem.sinks, piece.place(p_.problem, row_of(half)).head);
    };
    return {{sink(0), sink(1)}};
  }

  __device__ __forceinline__ void store(const Piece& piece, Sums& sums,
                                        const OnlineSoftmax& softmax,
                                        const OnlineSoftmax::Result& result) const {
    const Problem& problem = p_.problem;
    if (warp_ * kTile >= piece.rows) return;
    scale_rows(sums,
               {{result.factors.x[0] * problem.v_scale, result.factors.x[1] * problem.v_scale}});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool real = row_of(half) < piece.rows;
      const int columns = real ? problem.value_size : 0;
      const bool stores_lse = real && device::tile_column(0) == 0;
      if (piece.whole()) {
        const auto [token, head] = piece.place(problem, row_of(half));
        const int batch = piece.request.batch;
        device::store_row<T>(sums, half, problem.out.at<T>(batch, token, head), columns);
        if (stores_lse && problem.lse)
          *problem.lse.at<float>(batch, token, head) = result.lse.x[half];
      } else {
        const std::int64_t partial = p_.plan.partial(piece, piece.part, row_of(half));
        auto* pairs = reinterpret_cast<float2*>(p_.plan.partial_out + partial * problem.value_size +
                                                device::tile_column(0));
        carry_sum(sums, half, result.total.x[half]);
#pragma unroll
        for (int i = 0; i < 2 * kSizeTiles; ++i) {
          if (8 * i < columns)
            pairs[4 * i] = {sums[i / 2](half, i % 2 * 2), sums[i / 2](half, i % 2 * 2 + 1)};
        }
        if (stores_lse) p_.plan.partial_maxima[partial] = softmax.subtrahend(half);
      }
    }
  }

  const Parameters& p_;
  B::Shared& shared_;
  int warp_;
  Slot slot_;
};

}  // namespace merganser::attention::paged::hopper
