#pragma once

#include <cstdint>

#include "device/sm90/cluster.cuh"
#include "moe/top_k/config.h"
#include "moe/top_k/warp_reduce.cuh"

namespace merganser::topk {

inline constexpr int kMaxBlockWarps = kMaxBlockThreads / kWarpSize;

__device__ inline int exponent_of(unsigned power_of_two) { return 31 - __clz(power_of_two); }

// One warp's contribution to RowGroup::scan.
struct alignas(16) KeyCount {
  int count;
  OrderedBits highest;
  int overflowed;  // whether its list was too short
};

struct KeyCountScan : KeyCount {
  int before;  // the count of earlier warps
};

// The threads that share a long row: one block, or on Hopper a cluster.
template <Tier kTier>
struct RowGroup {
  static constexpr bool kCluster = kTier == Tier::sm90;

  int blocks, block, row;
  int warps = static_cast<int>(blockDim.x) / kWarpSize;
  int warp = device::warp_index();

  __device__ explicit RowGroup(const LongRowConfig& config)
      : blocks(kCluster ? config.blocks : 1),
        block(static_cast<int>(blockIdx.x) & (blocks - 1)),
        row(static_cast<int>(blockIdx.x) >> exponent_of(blocks)) {}

  [[nodiscard]] __device__ int threads() const { return blocks * warps * kWarpSize; }
  // Of this warp, within the group.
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

  // Totals over the group, with an exclusive prefix sum of the counts. `warp_counts` has room for
  // each warp of the block, and serves only once.
  [[nodiscard]] __device__ KeyCountScan scan(KeyCount* warp_counts, const KeyCount& own) const {
    if (lane_index() == 0) warp_counts[warp] = own;
    sync();
    KeyCountScan total{};
#pragma unroll 1
    for (int other = lane_index(); other < blocks * warps; other += kWarpSize) {
      const KeyCount theirs = read(warp_counts[other & (warps - 1)], other >> exponent_of(warps));
      total.count += theirs.count;
      total.highest = max(total.highest, theirs.highest);
      total.overflowed |= theirs.overflowed;
      if (other < block * warps + warp) total.before += theirs.count;
    }
    return {{.count = warp_sum(total.count),
             .highest = __reduce_max_sync(kAllLanes, total.highest),
             .overflowed = __any_sync(kAllLanes, total.overflowed)},
            warp_sum(total.before)};
  }

  // A block's shared memory ends with it, so it may exit only once the others are done reading.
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

}  // namespace merganser::topk
