#pragma once

#include <cstdint>

#include "device/sm90/mbarrier.cuh"

// A ring of stages in shared memory, which producers fill and consumers empty. The names are those
// of CUTLASS's pipelines.
namespace merganser::device {

// kRefill is the proxy that overwrites a stage after threads have read it. A stage that holds its
// own barriers has its data as a first base, which keeps their alignment, and these as the second.
template <Proxy kRefill = Proxy::generic>
struct StageBarriers {
  Mbarrier<> full;
  Mbarrier<kRefill> empty;

  // By one thread, before a __syncthreads, with the numbers of threads that arrive.
  __device__ void init(int producers, int consumers) {
    full.init_for_threads(producers);
    empty.init_for_threads(consumers);
  }

  __device__ void producer_acquire(Phase phase) { empty.wait(phase.previous()); }
  __device__ void consumer_wait(Phase phase) { full.wait(phase); }
};

// A warp's place in a ring. The four steps are for a ring of StageBarriers.
template <typename Stage, int kStages>
class PipelineState {
 public:
  __device__ explicit PipelineState(Stage (&stages)[kStages], int first = 0)
      : stage_(&stages[first]), index_(first) {}

  __device__ Stage& operator*() const { return *stage_; }
  __device__ Stage* operator->() const { return stage_; }
  [[nodiscard]] __device__ int index() const { return index_; }
  [[nodiscard]] __device__ Phase phase() const { return phase_; }

  __device__ void producer_acquire() const { stage_->producer_acquire(phase_); }
  __device__ void producer_commit() const { stage_->full.arrive(); }
  // The stage is full once so many bytes have landed. Returns the address for them to report to.
  __device__ std::uint32_t producer_commit(int bytes) const {
    return stage_->full.arrive_expect_tx(bytes);
  }
  __device__ void consumer_wait() const { stage_->consumer_wait(phase_); }
  __device__ void consumer_release() const { stage_->empty.arrive(); }

  // By at most kStages.
  __device__ void advance(int steps = 1) {
    const bool wraps = index_ + steps >= kStages;
    const int move = wraps ? steps - kStages : steps;
    stage_ += move;
    index_ += move;
    phase_.parity ^= wraps ? 1 : 0;
  }

 private:
  Stage* stage_;
  int index_;
  Phase phase_;
};

// A kernel lays the stages' data out itself, and indexes it by State::index().
template <int kStages, Proxy kRefill = Proxy::generic>
struct Pipeline {
  StageBarriers<kRefill> stages[kStages];

  struct State : PipelineState<StageBarriers<kRefill>, kStages> {
    __device__ explicit State(Pipeline& pipeline)
        : PipelineState<StageBarriers<kRefill>, kStages>(pipeline.stages) {}
  };

  __device__ StageBarriers<kRefill>& operator[](int stage) { return stages[stage]; }
};

}  // namespace merganser::device
