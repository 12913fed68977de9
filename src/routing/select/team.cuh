#pragma once

#include <cstdint>

#include "device/cluster.cuh"
#include "routing/select/lanes.cuh"
#include "routing/select/plan.h"

namespace merganser::selection {

inline constexpr int kMaxTeamWarps = kMaxTeamThreads / kWarpSize;  // in each of its blocks

__device__ inline int exponent_of(unsigned power_of_two) { return 31 - __clz(power_of_two); }

// What one warp tells its team of some keys.
struct alignas(16) Report {
  int count;
  Level highest;
  int incomplete;  // whether it had to leave some out
};

struct Census : Report {
  int before;  // the count of earlier warps
};

// The threads that share a long row: one block, or on Hopper a cluster.
template <Tier kTier>
struct Team {
  static constexpr bool kCluster = kTier == Tier::sm90;

  int blocks, block, row;
  int warps = static_cast<int>(blockDim.x) / kWarpSize;
  int warp = device::warp_index();

  __device__ explicit Team(const LongRowPlan& plan)
      : blocks(kCluster ? plan.blocks : 1),
        block(static_cast<int>(blockIdx.x) & (blocks - 1)),
        row(static_cast<int>(blockIdx.x) >> exponent_of(blocks)) {}

  [[nodiscard]] __device__ int threads() const { return blocks * warps * kWarpSize; }
  // Of this warp, within the team.
  [[nodiscard]] __device__ int first_thread() const { return (block * warps + warp) * kWarpSize; }

  // A barrier that publishes shared memory.
  __device__ void sync() const {
    if constexpr (kCluster) {
      __syncwarp();
      device::cluster::arrive_publishing();
      device::cluster::wait();
    } else {
      __syncthreads();
    }
  }

  // Another block's copy of something in shared memory.
  template <typename T>
  [[nodiscard]] __device__ T read(const T& local, int from) const {
    if constexpr (kCluster) return *static_cast<const T*>(__cluster_map_shared_rank(&local, from));
    return local;
  }

  // `reports` has room for each warp of the block, and serves only once.
  [[nodiscard]] __device__ Census census(Report* reports, const Report& own) const {
    if (lane_index() == 0) reports[warp] = own;
    sync();
    Census sum{};
#pragma unroll 1
    for (int other = lane_index(); other < blocks * warps; other += kWarpSize) {
      const Report report = read(reports[other & (warps - 1)], other >> exponent_of(warps));
      sum.count += report.count;
      sum.highest = max(sum.highest, report.highest);
      sum.incomplete |= report.incomplete;
      if (other < block * warps + warp) sum.before += report.count;
    }
    return {{.count = lanes_sum(sum.count),
             .highest = __reduce_max_sync(kAllLanes, sum.highest),
             .incomplete = __any_sync(kAllLanes, sum.incomplete)},
            lanes_sum(sum.before)};
  }

  // A block's shared memory ends with it, so it may leave only once the others are done reading.
  __device__ void done_reading() const {
    if constexpr (kCluster) device::cluster::arrive();
  }
  __device__ void leave() const {
    if constexpr (kCluster) {
      __syncwarp();
      device::cluster::wait();
    }
  }
};

}  // namespace merganser::selection
