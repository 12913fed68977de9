#pragma once

#include <bit>

#include "attention/dense_backward/sm90/grad_q.cuh"
#include "attention/dense_backward/sm90/softmax_backward.cuh"

// The two consumer warpgroups. For every step they compute
//
//   scores = owned qk x streamed qk^T       grad_p = owned vdo x streamed vdo^T
//   grad_v += p x streamed vdo              grad_k or grad_q += grad_scores x streamed qk
//
// and in the fused pass also grad_scores^T x k, which they add to grad_q's accumulator in memory.
namespace merganser::attention::dense_backward::sm90 {

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Parameters& parameters, int warp)
      : p_(parameters),
        shared_(device::shared_storage<typename C::SharedStorage>()),
        warp_(warp),
        qk_state_(shared_.qk_pipeline),
        vdo_state_(shared_.vdo_pipeline),
        exchange_(shared_.exchange_pipeline),
        grad_q_(parameters.grad_q.acc, warp) {}

  __device__ __forceinline__ void run() {
    if constexpr (C::kSide == Rows::queries) {
      C::for_each_work_tile(shared_, [&](const WorkTile& work) { compute_grad_q(work); });
    } else if constexpr (C::kSharing != Sharing::by_role) {
      ping_pong().start();
      C::for_each_work_tile(shared_, [&](const WorkTile& work) { compute_grad_kv(work); });
      if constexpr (C::kFused) device::tma::wait_for_store_reads<0>();
    } else if (warpgroup() == 0) {
      C::for_each_work_tile(shared_, [&](const WorkTile& work) { compute_grad_v(work); });
    } else {
      C::for_each_work_tile(shared_, [&](const WorkTile& work) { compute_grad_k(work); });
    }
  }

 private:
  using T = C::T;
  using Scores = SoftmaxBackward<C>::Scores;
  using Operands = SoftmaxBackward<C>::Operands;
  using GradQkAcc = AccFragment[C::kHeadSize / kFragmentSize];
  using GradVAcc = AccFragment[C::kValueSize / kFragmentSize];

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
  [[nodiscard]] __device__ int warp_row() const { return warp_ * kFragmentSize % C::kOwnedRows; }
  [[nodiscard]] __device__ int warpgroup_row() const {
    return warpgroup() * kWarpgroupRows % C::kOwnedRows;
  }
  [[nodiscard]] __device__ C::StepInfo& info() const { return shared_.info[qk_state_.index()]; }
  [[nodiscard]] __device__ auto& qk() const { return shared_.qk[qk_state_.index()]; }
  [[nodiscard]] __device__ auto& vdo() const { return shared_.vdo[vdo_state_.index()]; }

  // One warpgroup's softmax backward overlaps the other's MMAs.
  [[nodiscard]] __device__ auto ping_pong() const {
    return device::PingPongBarrier<2>(warpgroup());
  }

  __device__ void wait_vdo() const { vdo_state_.consumer_wait(); }
  __device__ void release_qk() const { qk_state_.consumer_release(); }
  __device__ void release_vdo() const { vdo_state_.consumer_release(); }
  __device__ void release_owned() const { shared_.owned_barriers.empty.arrive(); }

  // Calls step(kind) for each step of a work tile. That must release the step's qk and vdo stages.
  template <typename Do>
  __device__ __forceinline__ void for_each_step(Do&& step) {
    shared_.owned_barriers.consumer_wait(work_phase_);
    work_phase_ = work_phase_.next();
#pragma unroll 1
    for (;; qk_state_.advance(), vdo_state_.advance()) {
      qk_state_.consumer_wait();
      const int kind = device::uniform(info().step.kind);
      if (kind == Step::end) break;
      step(kind);
    }
    release_qk();
    qk_state_.advance();
  }

  __device__ __forceinline__ void issue_scores(Scores& scores) const {
    issue_abt<T>(scores, shared_.resident.qk(), warpgroup_row(), qk());
  }
  __device__ __forceinline__ void issue_grad_p(Scores& grad_p) const {
    issue_abt<T>(grad_p, shared_.resident.vdo(), warpgroup_row(), vdo());
  }

  __device__ __forceinline__ void compute_grad_q(const WorkTile& work) {
    const SoftmaxBackward<C> softmax(p_, work, warp_row());
    GradQkAcc acc{};
    for_each_step([&](int kind) {
      Scores scores, grad_p;
      Operands p, grad_scores;
      // V goes first and is soon free again, so one stage of it will do.
      wait_vdo();
      issue_grad_p(grad_p);
      issue_scores(scores);
      wgmma::wait<1>(grad_p);
      release_vdo();
      wgmma::wait<0>(scores);
      softmax.probs_and_grad_scores(kind, info(), scores, grad_p, p, grad_scores);
      issue_ab(acc, grad_scores, qk());
      wgmma::wait<0>(acc);
      release_qk();
    });
    release_owned();
    epilogue(acc, p_.grad_q, work);
  }

  __device__ __forceinline__ void compute_grad_kv(const WorkTile& work) {
    const SoftmaxBackward<C> softmax(p_, work, warp_row());
    GradQkAcc grad_k{};
    GradVAcc grad_v{};
    for_each_step([&](int kind) {
      if constexpr (C::kSharing == Sharing::joint) {
        joint_step(kind, softmax, grad_k, grad_v);
      } else {
        sequential_step(kind, softmax, grad_k, grad_v);
      }
    });
    if constexpr (C::kFused) grad_q_.end_work_tile();
    release_owned();
    epilogue(grad_k, p_.grad_k, work);
    epilogue(grad_v, p_.grad_v, work);
  }

  __device__ __forceinline__ void joint_step(int kind, const SoftmaxBackward<C>& softmax,
                                             GradQkAcc& grad_k, GradVAcc& grad_v) {
    Scores scores, grad_p;
    Operands p, grad_scores;
    issue_scores(scores);
    wait_vdo();
    issue_grad_p(grad_p);
    wgmma::wait<0>(scores);
    pin_all(grad_p);
    softmax.probs_and_grad_scores(kind, info(), scores, grad_p, p, grad_scores);
    ping_pong().wait();
    typename GradQAccumulator<C>::Acc grad_q;
    if constexpr (C::kFused) grad_q_.issue(grad_q, grad_scores);
    issue_ab(grad_v, p, vdo());
    issue_ab(grad_k, grad_scores, qk());
    ping_pong().arrive();
    if constexpr (C::kFused) {
      wgmma::wait<2>(grad_q);
      grad_q_.add(grad_q);
      grad_q_.end_step(info().step.block_index);
    }
    wgmma::wait<0>(grad_k);
    pin_all(grad_v);
    release_qk();
    release_vdo();
  }

  __device__ __forceinline__ void sequential_step(int kind, const SoftmaxBackward<C>& softmax,
                                                  GradQkAcc& grad_k, GradVAcc& grad_v) {
    Operands p, grad_scores;
    compute_probs(kind, softmax, p, grad_scores);
    wait_vdo();
    ping_pong().wait();
    issue_ab(grad_v, p, vdo());
    wgmma::wait<0>(grad_v);
    Scores grad_p;
    issue_grad_p(grad_p);
    ping_pong().arrive();
    wgmma::wait<0>(grad_p);
    release_vdo();
    softmax.to_grad_scores(info(), grad_p, grad_scores);
    typename GradQAccumulator<C>::Acc grad_q;
    if constexpr (C::kFused) grad_q_.issue(grad_q, grad_scores);
    issue_ab(grad_k, grad_scores, qk());
    if constexpr (C::kFused) {
      wgmma::wait<1>(grad_q);
      grad_q_.add(grad_q);
    }
    const int block_index = info().step.block_index;
    wgmma::wait<0>(grad_k);
    release_qk();
    if constexpr (C::kFused) grad_q_.end_step(block_index);
  }

  __device__ __forceinline__ void compute_probs(int kind, const SoftmaxBackward<C>& softmax,
                                                Operands& p, Operands& factors) const {
    Scores scores;
    issue_scores(scores);
    wgmma::wait<0>(scores);
    softmax.probs_and_factors(kind, info(), scores, p, factors);
  }

  // By role: the first warpgroup computes p and accumulates grad_v, and passes the factors to the
  // second.
  [[nodiscard]] __device__ uint4& exchanged_factors(int t) const {
    return shared_.resident.factors[exchange_.index()][t][threadIdx.x % kWarpgroupThreads];
  }

  __device__ __forceinline__ void compute_grad_v(const WorkTile& work) {
    const SoftmaxBackward<C> softmax(p_, work, warp_row());
    GradVAcc acc{};
    for_each_step([&](int kind) {
      Operands p, factors;
      compute_probs(kind, softmax, p, factors);
      release_qk();
      exchange_.producer_acquire();
#pragma unroll
      for (int t = 0; t < C::kFragments; ++t)
        exchanged_factors(t) = std::bit_cast<uint4>(factors[t]);
      exchange_.producer_commit();
      exchange_.advance();
      wait_vdo();
      issue_ab(acc, p, vdo());
      wgmma::wait<0>(acc);
      release_vdo();
    });
    release_owned();
    epilogue(acc, p_.grad_v, work);
  }

  __device__ __forceinline__ void compute_grad_k(const WorkTile& work) {
    const SoftmaxBackward<C> softmax(p_, work, warp_row());
    GradQkAcc acc{};
    for_each_step([&](int /*kind*/) {
      Scores grad_p;
      wait_vdo();
      issue_grad_p(grad_p);
      wgmma::wait<0>(grad_p);
      release_vdo();
      Operands grad_scores;
      exchange_.consumer_wait();
#pragma unroll
      for (int t = 0; t < C::kFragments; ++t)
        grad_scores[t] = std::bit_cast<device::OperandFragment<T>>(exchanged_factors(t));
      exchange_.consumer_release();
      exchange_.advance();
      softmax.to_grad_scores(info(), grad_p, grad_scores);
      issue_ab(acc, grad_scores, qk());
      wgmma::wait<0>(acc);
      release_qk();
    });
    release_owned();
    epilogue(acc, p_.grad_k, work);
  }

  template <int kCount>
  __device__ __forceinline__ void epilogue(AccFragment (&fragments)[kCount], const Output& output,
                                           const WorkTile& work) const {
    if (C::kSide == Rows::keys && output.acc != nullptr) {
      constexpr int kBlocks = kCount / kTileFragments;
      const std::int64_t row = std::int64_t{work.block_index} * C::kOwnedRows + warp_row();
      AccTile* acc_tiles = output.acc + row / AccTile::kRows * kBlocks;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) store_tile(&fragments[i * kTileFragments], acc_tiles[i]);
    } else {
      const int head = C::kSide == Rows::keys ? work.key_head : work.query_heads.begin;
      store_rows<T>(fragments, output, {work.batch, head, work.first + warp_row(), 0, work.own});
    }
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int warp_;
  device::Pipeline<C::kQkStages>::State qk_state_;
  device::Pipeline<C::kVdoStages>::State vdo_state_;
  device::Pipeline<2>::State exchange_;
  GradQAccumulator<C> grad_q_;
  device::Phase work_phase_;
};

}  // namespace merganser::attention::dense_backward::sm90
