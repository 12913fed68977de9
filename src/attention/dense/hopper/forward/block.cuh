#pragma once

#include <cuda.h>

#include "attention/dense/hopper/forward/order.h"
#include "device/mailbox.cuh"
#include "device/shared_tile.cuh"

// What the roles of the forward kernel share. See docs/attention-kernel.md.
namespace merganser::attention::dense::hopper::forward {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = 64;  // queries of a warpgroup
inline constexpr int kBoxColumns = 64;

struct Shape {
  int head_size;
  int value_size;
  int groups;  // of consumer warps
  int keys;    // of a step
  // Queries that stay in registers spare shared memory's bandwidth.
  bool holds_queries;
  // Whether it has the code for block masks, segments, bias and softcap.
  bool general;
  // Taller strips waste more at the ends of a sequence, and pay only where a query has many keys.
  int least_keys;

  [[nodiscard]] constexpr int queries() const { return groups * kGroupRows; }
};

// A strip of one head's queries. Its steps go through the keys from the last to the first.
struct alignas(16) Task {
  Band band;  // whose queries are all the rows of the strip
  Range own;  // those that are stored
  int batch;
  int head;
  int steps;  // 0 once there are no more tasks
  // The keys, or with a block mask the entries. Without any, it takes one step through nothing.
  Range walk;
  Range unmasked;  // the keys that all its own queries see
};

struct Step {
  static constexpr int kUnmasked = -2;

  int first_key;
  int bitmap;  // as in a Patch, or kUnmasked
};

struct Parameters {
  CUtensorMap q, k, v;
  ForwardProblem problem;
  Order order;
  Unit unit;   // of the logits
  int paired;  // whether two blocks take two heads of a group, and share their loads
  int clusters;
  int* claimed;  // zero at first; null if there is a cluster for each task
};

// Buffers that TMA fills and the consumers of a cluster empty.
template <int kRows, int kColumns, int kCount>
struct Ring {
  static constexpr int kStages = kCount;
  static constexpr int kBoxes = kColumns / kBoxColumns;
  static constexpr int kStageBytes = kRows * kColumns * 2;

  using Stage = device::SwizzledMatrix<kRows>[kBoxes];
  struct Signal {
    device::Handover<> filled;
    device::Handover<> emptied;
  };
  using Cursor = device::RingCursor<Signal, kStages>;
};

template <Shape kShape>
struct Block {
  static constexpr int kConsumerWarps = kShape.groups * kGroupWarps;
  static constexpr int kThreads = (1 + kShape.groups) * kGroupThreads;
  static constexpr int kStages =
      std::min(((224 << 10) - kShape.queries() * kShape.head_size * 2) /
                   (kShape.keys * (kShape.head_size + kShape.value_size) * 2),
               4);

  using Queries = Ring<kGroupRows, kShape.head_size, kShape.groups>;  // a stage for each warpgroup
  using Keys = Ring<kShape.keys, kShape.head_size, kStages>;
  using Values = Ring<kShape.keys, kShape.value_size, kStages>;
  // A task is dealt once the one before has a stage of keys. Each takes a stage, and its output is
  // stored during the next.
  using Tasks = device::Mailbox<Task, kStages + 3>;

  struct alignas(1024) Shared {
    Queries::Stage q[kShape.groups];
    Keys::Stage k[kStages];
    Values::Stage v[kStages];
    Queries::Signal q_signals[kShape.groups];
    Keys::Signal k_signals[kStages];
    Values::Signal v_signals[kStages];
    Step steps[kStages];  // beside the keys
    Tasks tasks;
    device::Handover<> wanted;
  };
};

}  // namespace merganser::attention::dense::hopper::forward
