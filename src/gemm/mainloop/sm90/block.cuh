#pragma once

#include "device/pipeline.cuh"
#include "device/sm90/cluster.cuh"
#include "device/warpgroup.cuh"
#include "gemm/mainloop/sm90/config.h"
#include "gemm/mainloop/sm90/scheduler.h"

// What the roles of a block share: a pipeline of operand stages, which TMA fills and wgmma reads.
namespace merganser::matmul::sm90 {

using device::kWarpgroupWarps;

template <typename TilePolicy, typename SchedulerPolicy>
struct Block {
  using Tile = TilePolicy;
  using Scheduler = SchedulerPolicy;
  using Cursor = Scheduler::template Cursor<Block>;
  using State = device::Pipeline<Tile::kStages>::State;

  struct SharedStorage {
    Tile::Stage stages[Tile::kStages];
    Tile::Staging staging;
    device::Pipeline<Tile::kStages> pipeline;
    Tile::StageScales scales[Tile::kStages];
    Scheduler::template Shared<Tile::kStages> scheduler;
  };

  SharedStorage& shared;
  const Tiling& tiling;
  const Scheduler& scheduler;
  unsigned cluster;
  ClusterCoord coord;

  // By one warp. So many threads arrive to fill a stage.
  __device__ void set_up(int producers) const {
    shared.scheduler.init();
    const int stage = device::lane_index();
    if (stage < Tile::kStages)
      shared.pipeline[stage].init(producers, Tile::kConsumerWarps * tiling.multicast_blocks());
  }

  // By every warp, from within its role: a kernel's code starts out in no cache, and the roles then
  // wait for theirs side by side.
  __device__ void wait_for_set_up() const {
    device::sync_roles();
    if (tiling.multicast_blocks() == 1) return;
    device::cluster::arrive();
    device::cluster::wait();
  }

  // A producer's loop, from `work`, which is at the cursor. For each work tile, start(work) gives a
  // function fill(state, k_tile, loads), which is called as each stage comes free. A tile with
  // K = 0 takes one stage with nothing in it, which spares the main loops a case.
  template <typename Work, typename Start>
  __device__ __forceinline__ void produce(Cursor& cursor, Work work, Start&& start) const {
    State state(shared.pipeline);
#pragma unroll 1
    for (; cursor.valid(); cursor.advance(), work = cursor.work()) {
      auto fill = start(work);
      int k_tile = 0;
#pragma unroll 1
      do {
        state.producer_acquire();
        fill(state, k_tile, work.k_tiles > 0);
        state.advance();
      } while (++k_tile < work.k_tiles);
    }
  }
};

// A consumer warp's state in the pipeline. A stage is empty once the warps of every block that it
// is multicast to have released it.
template <typename Tile>
class PipelineConsumer {
 public:
  template <typename Scheduler>
  __device__ explicit PipelineConsumer(const Block<Tile, Scheduler>& block)
      : read_(block.shared.pipeline),
        release_(block.shared.pipeline),
        arrives_(device::lane_index() < block.tiling.multicast_blocks()),
        remote_rank_(block.coord.split * block.tiling.multicast_blocks() +
                     (arrives_ ? device::lane_index() : 0)) {}

  // The index of the next stage, once it is full.
  __device__ int wait() {
    const int index = read_.index();
    read_.consumer_wait();
    read_.advance();
    return index;
  }

  // Releases the oldest stage that it holds.
  __device__ void release() {
    release_->empty.arrive_remote_if(arrives_, remote_rank_);
    release_.advance();
  }

  // Keeps its place in the pipeline through a tile that it has no part in.
  __device__ void skip(int k_tiles) {
#pragma unroll 1
    do {
      wait();
      __syncwarp();
      release();
    } while (--k_tiles > 0);
  }

 private:
  device::Pipeline<Tile::kStages>::State read_;
  device::Pipeline<Tile::kStages>::State release_;
  bool arrives_;
  int remote_rank_;
};

}  // namespace merganser::matmul::sm90
