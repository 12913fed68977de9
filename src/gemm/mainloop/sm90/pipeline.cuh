#pragma once

#include "device/pipeline.cuh"
#include "device/warpgroup.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/mainloop/sm90/config.h"
#include "gemm/mainloop/sm90/scheduler.h"

// A block's shared memory: a pipeline of operand stages, which TMA fills and wgmma reads.
namespace merganser::matmul::sm90 {

using device::kWarpgroupWarps;

// One producer warpgroup, and a consumer warpgroup for each 64 rows. `StageScales` is what else the
// main loop keeps for each stage.
template <int kTileRows, int kTileColumns, typename StageScales>
struct TileConfig {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStrips = ceil_div(kColumns, Strip::kColumns);
  static constexpr int kConsumerWarpgroups = kRows / kWarpgroupRows;
  static constexpr int kConsumerWarps = kRows / Strip::kRows;
  static constexpr int kThreads = (kWarpgroupWarps + kConsumerWarps) * kWarpSize;

  struct alignas(1024) Stage {
    char a[kRows][kTileKBytes];
    char b[ceil_div(kColumns, kWarpgroupRows) * kWarpgroupRows][kTileKBytes];
  };

  static constexpr int kBytes = 227 << 10;
  static constexpr int kStageBytes =
      sizeof(Stage) + sizeof(device::StageBarriers<>) + sizeof(StageScales);
  // Staging buffers come in pairs.
  static constexpr int kStagingBytes = kConsumerWarps * 2 * sizeof(StagingBuffer);
  static constexpr int kStages = (kBytes - kStagingBytes) / kStageBytes;
  static constexpr int kStagingBuffers = (kBytes - kStages * kStageBytes) / kStagingBytes * 2;

  using Pipeline = device::Pipeline<kStages>;
  using Io = StripIo<Tier::sm90, kStagingBuffers>;

  struct Shared {
    Stage stages[kStages];
    StagingBuffer staging[kConsumerWarps][kStagingBuffers];
    Pipeline pipeline;
    StageScales scales[kStages];
  };
};

// A consumer warp's state in the pipeline. A stage is empty once the warps of every block that it
// is multicast to have released it.
template <typename Config>
class PipelineConsumer {
 public:
  __device__ PipelineConsumer(Config::Pipeline& pipeline, const Tiling& tiling, ClusterCoord coord)
      : read_(pipeline),
        release_(pipeline),
        arrives_(device::lane_index() < tiling.multicast_blocks()),
        remote_rank_(coord.split * tiling.multicast_blocks() +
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

 private:
  Config::Pipeline::State read_;
  Config::Pipeline::State release_;
  bool arrives_;
  int remote_rank_;
};

}  // namespace merganser::matmul::sm90
