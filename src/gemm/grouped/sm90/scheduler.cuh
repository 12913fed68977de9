#pragma once

#include "device/work_queue.cuh"
#include "gemm/grouped/group_scan.cuh"
#include "gemm/grouped/sm90/config.h"

namespace merganser::matmul::grouped::sm90 {

// The K of a stage with ragged K, whose operands have 16 bits.
inline constexpr int kRaggedTileK = kTileKBytes / 2;

// A block's next tile.
struct WorkTile {
  static constexpr int kNoMore = -1;

  int group;  // or kNoMore, and then `row` is GroupScan::rows
  int row;
  int rows;  // how many of the tile's lie inside
  int column;
  int k_tiles;
  // With ragged K, the first K tile takes `lead` rows of zeros and then those from `first` on.
  int first;
  int lead;
  Multicast multicast;
};

// The next tile is scheduled once the producer has a stage for this one. Each tile takes a stage,
// so no role can then be more than a ring of them behind.
template <int kStages>
using WorkTileQueue = device::WorkQueue<WorkTile, kStages + 1>;

// The scheduler is dynamic: clusters claim the units of work in order from a counter. Units differ
// in length, so under a static schedule they would drift apart until those that read the same
// weights no longer met in L2.
struct SchedulerParameters {
  Groups groups;
  GroupTiler tiler;
  bool ragged_k;
  int m;
  int k_tiles;  // with ragged M
  int clusters;
  int* claimed;  // zero at first; null if there is a cluster for each unit

  __device__ int operator()(int group_rows) const { return tiler.units(ragged_k ? m : group_rows); }
};

// One warp of each cluster.
class TileScheduler {
 public:
  __device__ TileScheduler(const SchedulerParameters& scheduling, int cluster)
      : p_(scheduling), scan_(scheduling.groups, scheduling), unit_(cluster) {}

  // Each lane may ask for another block's.
  [[nodiscard]] __device__ WorkTile work(int rank) const {
    if (unit_ >= scan_.units()) return {.group = WorkTile::kNoMore, .row = scan_.rows()};
    const GroupEntry entry = scan_.find(unit_);
    const int rows = p_.ragged_k ? p_.m : entry.rows;
    const TilePlace place = p_.tiler.place(rows, entry.unit, rank);
    const int k_tiles = p_.ragged_k ? ceil_div(entry.rows, kRaggedTileK) : p_.k_tiles;
    return {.group = entry.group,
            .row = place.row + (p_.ragged_k ? 0 : entry.first_row),
            .rows = place.rows,
            .column = place.column,
            .k_tiles = k_tiles,
            .first = entry.first_row,
            .lead = k_tiles * kRaggedTileK - entry.rows,
            .multicast = place.multicast};
  }

  __device__ void claim_next() {
    if (p_.claimed != nullptr) {
      if (device::lane_index() == 0) unit_ = atomicAdd(p_.claimed, 1);
      unit_ = device::uniform(unit_);
    }
    unit_ += p_.clusters;
  }

 private:
  const SchedulerParameters& p_;
  GroupScan<SchedulerParameters> scan_;
  int unit_;
};

}  // namespace merganser::matmul::grouped::sm90
