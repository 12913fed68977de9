#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/sm90/warpgroup.cuh"
#include "attention/paged/scheduler.h"
#include "device/smem_tile.cuh"
#include "device/work_queue.cuh"

// What the roles of the Hopper kernel share. See docs/paged-attention.md.
namespace merganser::attention::paged::sm90 {

inline constexpr int kWarpgroups = 2;  // of consumers
inline constexpr int kRows = kWarpgroups * kWarpgroupRows;
inline constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;

struct Parameters {
  Problem problem;
  Plan plan;
  int stages;  // of kv_pipeline
  bool float8;
  Divisor by_requests;
};

struct WorkTile {
  KvSplit split;
  int steps;  // 0 once there are no more. A split without keys takes one step through zeros.
};

// No role is ever so many work tiles ahead of another, for each takes two stages and Q's buffers.
using WorkQueue = device::WorkQueue<WorkTile, 16>;

// A PipelineState whose number of stages depends on the cache's dtype.
struct KvState {
  int index = 0;
  device::Phase phase;

  __device__ void advance(int stages) {
    if (++index == stages) *this = {0, phase.next()};
  }
};

// Heads may be smaller than kSize, and are padded with zeros.
template <int kSize>
struct Config {
  static constexpr int kKeys = kSize <= 128 ? 128 : 64;  // of a step
  static constexpr int kBoxes = kSize / 64;

  using Queries = device::SwizzledMatrix<kRows>[kBoxes];
  using Matrix = device::SwizzledMatrix<kKeys>[kBoxes];  // a step's keys, or its values

  static constexpr int kStages = ((224 << 10) - sizeof(Queries)) / sizeof(Matrix);
  // Float8 matrices land in staging buffers, two to a stage, which leaves the pipeline so many.
  static constexpr int kFloat8Stages = std::max(kStages / 2 + 1, 4);
  static constexpr int kStagingBuffers = std::min(2 * (kStages - kFloat8Stages), 6);

  struct alignas(1024) SharedStorage {
    Queries queries;
    Matrix kv[kStages];
    device::Pipeline<kWarpgroups> q_pipeline;
    device::Pipeline<kStages> kv_pipeline;
    WorkQueue work_queue;
    TileScheduler scheduler;
  };
};

}  // namespace merganser::attention::paged::sm90
