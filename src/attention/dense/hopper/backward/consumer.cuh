#pragma once

#include <bit>

#include "attention/dense/hopper/backward/query_sums.cuh"
#include "attention/dense/hopper/backward/weights.cuh"
#include "device/turns.cuh"

// The two warpgroups that multiply. For every step they compute
//
//   scores = owned head x streamed head^T          grad_p = owned value x streamed value^T
//   value sums += p x streamed value               which is grad_v
//   head sums += grad_scores x streamed head       which is grad_k, or grad_q
//
// and in the fused pass also grad_scores^T x k, which they add to the sums of grad_q.
namespace merganser::attention::dense::hopper::backward {

template <typename B>
class Consumer {
 public:
  __device__ Consumer(const Parameters& parameters, int warp)
      : p_(parameters),
        shared_(device::shared_storage<typename B::Shared>()),
        warp_(warp),
        head_stage_(shared_.head_signals),
        value_stage_(shared_.value_signals),
        exchange_(shared_.exchange_signals),
        query_sums_(parameters.grad_q.sums, warp) {}

  __device__ __forceinline__ void run() {
    if constexpr (B::kSide == Rows::queries) {
      B::for_each_job(shared_, [&](const Job& job) { serve_queries(job); });
    } else if constexpr (B::kFit != Fit::by_role) {
      turns().start();
      B::for_each_job(shared_, [&](const Job& job) { serve_keys(job); });
      if constexpr (B::kFused) device::tma::wait_for_store_reads<0>();
    } else if (group() == 0) {
      B::for_each_job(shared_, [&](const Job& job) { serve_grad_v(job); });
    } else {
      B::for_each_job(shared_, [&](const Job& job) { serve_grad_k(job); });
    }
  }

 private:
  using T = B::T;
  using Tile = device::Tile;
  using Tiles = Weigher<B>::Tiles;
  using Weights = Weigher<B>::Weights;
  using HeadSums = Tile[B::kHeadSize / device::kTile];
  using ValueSums = Tile[B::kValueSize / device::kTile];

  [[nodiscard]] __device__ int group() const { return warp_ / kGroupWarps; }
  [[nodiscard]] __device__ int warp_row() const { return warp_ * device::kTile % B::kOwnedRows; }
  [[nodiscard]] __device__ int group_row() const { return group() * kGroupRows % B::kOwnedRows; }
  [[nodiscard]] __device__ B::Notes& notes() const { return shared_.notes[head_stage_.index()]; }
  [[nodiscard]] __device__ auto& heads() const { return shared_.heads[head_stage_.index()]; }
  [[nodiscard]] __device__ auto& values() const { return shared_.values[value_stage_.index()]; }

  // The warpgroups take turns at the tensor cores, so that one weighs while the other multiplies.
  [[nodiscard]] __device__ auto turns() const { return device::Turns<2>(group()); }

  __device__ void wait_for_values() const { value_stage_->filled.wait(value_stage_.lap()); }
  __device__ void release_heads() const { head_stage_->emptied.signal(); }
  __device__ void release_values() const { value_stage_->emptied.signal(); }
  __device__ void release_owned() const { shared_.resident_signals.emptied.signal(); }

  // Calls step(kind) for each step of a job. That must release the step's heads and values.
  template <typename Do>
  __device__ __forceinline__ void for_each_step(Do&& step) {
    shared_.resident_signals.filled.wait(job_lap_);
    job_lap_ = job_lap_.next();
#pragma unroll 1
    for (;; head_stage_.advance(), value_stage_.advance()) {
      head_stage_->filled.wait(head_stage_.lap());
      const int kind = device::uniform(notes().step.kind);
      if (kind == Step::end) break;
      step(kind);
    }
    release_heads();
    head_stage_.advance();
  }

  __device__ __forceinline__ void start_scores(Tiles& scores) const {
    start_outer<T>(scores, shared_.resident.head(), group_row(), heads());
  }
  __device__ __forceinline__ void start_grad_p(Tiles& grad_p) const {
    start_outer<T>(grad_p, shared_.resident.value(), group_row(), values());
  }

  __device__ __forceinline__ void serve_queries(const Job& job) {
    const Weigher<B> weigher(p_, job, warp_row());
    HeadSums sums{};
    for_each_step([&](int kind) {
      Tiles scores, grad_p;
      Weights p, grad_scores;
      // The values go first and are soon free again, so one stage of them will do.
      wait_for_values();
      start_grad_p(grad_p);
      start_scores(scores);
      wgmma::wait<1>(grad_p);
      release_values();
      wgmma::wait<0>(scores);
      weigher.weigh(kind, notes(), scores, grad_p, p, grad_scores);
      start_sums(sums, grad_scores, heads());
      wgmma::wait<0>(sums);
      release_heads();
    });
    release_owned();
    store(sums, p_.grad_q, job);
  }

  __device__ __forceinline__ void serve_keys(const Job& job) {
    const Weigher<B> weigher(p_, job, warp_row());
    HeadSums head_sums{};
    ValueSums value_sums{};
    for_each_step([&](int kind) {
      if constexpr (B::kFit == Fit::at_once) {
        step_at_once(kind, weigher, head_sums, value_sums);
      } else {
        step_in_turn(kind, weigher, head_sums, value_sums);
      }
    });
    if constexpr (B::kFused) query_sums_.end_job();
    release_owned();
    store(head_sums, p_.grad_k, job);
    store(value_sums, p_.grad_v, job);
  }

  __device__ __forceinline__ void step_at_once(int kind, const Weigher<B>& weigher,
                                               HeadSums& head_sums, ValueSums& value_sums) {
    Tiles scores, grad_p;
    Weights p, grad_scores;
    start_scores(scores);
    wait_for_values();
    start_grad_p(grad_p);
    wgmma::wait<0>(scores);
    pin_all(grad_p);
    weigher.weigh(kind, notes(), scores, grad_p, p, grad_scores);
    turns().await();
    typename QuerySums<B>::Sums grad_q;
    if constexpr (B::kFused) query_sums_.start(grad_q, grad_scores);
    start_sums(value_sums, p, values());
    start_sums(head_sums, grad_scores, heads());
    turns().pass();
    if constexpr (B::kFused) {
      wgmma::wait<2>(grad_q);
      query_sums_.add(grad_q);
      query_sums_.end_step(notes().step.place);
    }
    wgmma::wait<0>(head_sums);
    pin_all(value_sums);
    release_heads();
    release_values();
  }

  __device__ __forceinline__ void step_in_turn(int kind, const Weigher<B>& weigher,
                                               HeadSums& head_sums, ValueSums& value_sums) {
    Weights p, weights;
    make_p_and_factors(kind, weigher, p, weights);
    wait_for_values();
    turns().await();
    start_sums(value_sums, p, values());
    wgmma::wait<0>(value_sums);
    Tiles grad_p;
    start_grad_p(grad_p);
    turns().pass();
    wgmma::wait<0>(grad_p);
    release_values();
    weigher.to_grad_scores(notes(), grad_p, weights);
    typename QuerySums<B>::Sums grad_q;
    if constexpr (B::kFused) query_sums_.start(grad_q, weights);
    start_sums(head_sums, weights, heads());
    if constexpr (B::kFused) {
      wgmma::wait<1>(grad_q);
      query_sums_.add(grad_q);
    }
    const int place = notes().step.place;
    wgmma::wait<0>(head_sums);
    release_heads();
    if constexpr (B::kFused) query_sums_.end_step(place);
  }

  __device__ __forceinline__ void make_p_and_factors(int kind, const Weigher<B>& weigher,
                                                     Weights& p, Weights& factors) const {
    Tiles scores;
    start_scores(scores);
    wgmma::wait<0>(scores);
    weigher.weigh_scores(kind, notes(), scores, p, factors);
  }

  // By role: the first warpgroup makes p and sums grad_v, and hands the factors to the second.
  [[nodiscard]] __device__ uint4& exchanged_factors(int t) const {
    return shared_.resident.factors[exchange_.index()][t][threadIdx.x % kGroupThreads];
  }

  __device__ __forceinline__ void serve_grad_v(const Job& job) {
    const Weigher<B> weigher(p_, job, warp_row());
    ValueSums sums{};
    for_each_step([&](int kind) {
      Weights p, factors;
      make_p_and_factors(kind, weigher, p, factors);
      release_heads();
      exchange_->emptied.wait(exchange_.lap().previous());
#pragma unroll
      for (int t = 0; t < B::kTiles; ++t) exchanged_factors(t) = std::bit_cast<uint4>(factors[t]);
      exchange_->filled.signal();
      exchange_.advance();
      wait_for_values();
      start_sums(sums, p, values());
      wgmma::wait<0>(sums);
      release_values();
    });
    release_owned();
    store(sums, p_.grad_v, job);
  }

  __device__ __forceinline__ void serve_grad_k(const Job& job) {
    const Weigher<B> weigher(p_, job, warp_row());
    HeadSums sums{};
    for_each_step([&](int /*kind*/) {
      Tiles grad_p;
      wait_for_values();
      start_grad_p(grad_p);
      wgmma::wait<0>(grad_p);
      release_values();
      Weights weights;
      exchange_->filled.wait(exchange_.lap());
#pragma unroll
      for (int t = 0; t < B::kTiles; ++t)
        weights[t] = std::bit_cast<device::PackedTile<T>>(exchanged_factors(t));
      exchange_->emptied.signal();
      exchange_.advance();
      weigher.to_grad_scores(notes(), grad_p, weights);
      start_sums(sums, weights, heads());
      wgmma::wait<0>(sums);
      release_heads();
    });
    release_owned();
    store(sums, p_.grad_k, job);
  }

  template <int kCount>
  __device__ __forceinline__ void store(Tile (&tiles)[kCount], const Output& output,
                                        const Job& job) const {
    if (B::kSide == Rows::keys && output.sums != nullptr) {
      constexpr int kBlocks = kCount / kFragmentTiles;
      const std::int64_t row = std::int64_t{job.place} * B::kOwnedRows + warp_row();
      Fragment* fragments = output.sums + row / Fragment::kRows * kBlocks;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) store_fragment(&tiles[i * kFragmentTiles], fragments[i]);
    } else {
      const int head = B::kSide == Rows::keys ? job.key_head : job.query_heads.begin;
      store_rows<T>(tiles, output, {job.batch, head, job.first + warp_row(), 0, job.own});
    }
  }

  const Parameters& p_;
  B::Shared& shared_;
  int warp_;
  device::RingCursor<Signals, B::kHeadStages> head_stage_;
  device::RingCursor<Signals, B::kValueStages> value_stage_;
  device::RingCursor<Signals, 2> exchange_;
  QuerySums<B> query_sums_;
  device::Lap job_lap_;
};

}  // namespace merganser::attention::dense::hopper::backward
