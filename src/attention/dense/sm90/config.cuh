#pragma once

#include <cuda.h>

#include "attention/common/sm90/warpgroup.cuh"
#include "attention/dense/sm90/scheduler.h"
#include "device/smem_tile.cuh"
#include "device/work_queue.cuh"

// What the roles of the forward kernel share. See docs/attention-kernel.md.
namespace merganser::attention::dense::sm90 {

inline constexpr int kBoxColumns = 64;

struct Shape {
  int head_size;
  int value_size;
  int warpgroups;  // of consumers
  int keys;        // of a step
  // Queries that stay in registers spare shared memory's bandwidth.
  bool q_in_registers;
  // Whether it has the code for block masks, segments, bias and a Score.
  bool general;
  // Taller row blocks waste more at the ends of a sequence, and pay only where a query has many
  // keys.
  int least_keys;

  [[nodiscard]] constexpr int queries() const { return warpgroups * kWarpgroupRows; }
};

// A row block of one head's queries. Its steps go through the keys from the last to the first.
struct alignas(16) WorkTile {
  Band band;  // whose queries are all the rows of the row block
  Range own;  // those that are stored
  int batch;
  int head;
  int steps;  // 0 once there are no more work tiles
  // The keys, or with a block mask the entries. Without any, it takes one step through nothing.
  Range kv_range;
  Range unmasked;  // the keys that all its own queries see
};

struct Step {
  static constexpr int kUnmasked = -2;

  int first_key;
  int bitmap;  // as in ScoreCoord, or kUnmasked
};

struct Parameters {
  CUtensorMap q, k, v;
  ForwardProblem problem;
  TileScheduler scheduler;
  LogitUnit unit;  // of the logits
  int paired;      // whether two blocks take two heads of a group, and share their loads
  int clusters;
  int* tile_counter;  // zero at first; null if there is a cluster for each work tile
};

template <Shape kShape>
struct Config {
  static constexpr int kConsumerWarps = kShape.warpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kShape.warpgroups) * kWarpgroupThreads;
  static constexpr int kStages =
      std::min(((224 << 10) - kShape.queries() * kShape.head_size * 2) /
                   (kShape.keys * (kShape.head_size + kShape.value_size) * 2),
               4);

  template <int kRows, int kColumns>
  using Matrix = device::SwizzledMatrix<kRows>[kColumns / kBoxColumns];
  static constexpr int kQueryBoxes = kShape.head_size / kBoxColumns;

  // TMA fills a stage, and the consumers of the whole cluster empty it.
  using Pipeline = device::Pipeline<kStages>;
  // A work tile is scheduled once the one before has a stage of K. Each takes a stage, and its
  // epilogue runs during the next.
  using WorkQueue = device::WorkQueue<WorkTile, kStages + 3>;

  struct alignas(1024) SharedStorage {
    Matrix<kWarpgroupRows, kShape.head_size> q[kShape.warpgroups];
    Matrix<kShape.keys, kShape.head_size> k[kStages];
    Matrix<kShape.keys, kShape.value_size> v[kStages];
    device::Pipeline<kShape.warpgroups> q_pipeline;  // a stage for each warpgroup
    Pipeline k_pipeline;
    Pipeline v_pipeline;
    Step steps[kStages];  // beside the keys
    WorkQueue work_queue;
    device::Mbarrier<> wants_work;
  };
};

}  // namespace merganser::attention::dense::sm90
