#pragma once

#include "experts/directory.cuh"
#include "experts/hopper/task.cuh"

namespace merganser::experts::hopper {

// Hands out the units of work in order, each when a cluster asks. Units differ in length, so fixed
// turns would drift apart until those that read the same weights no longer met in L2.
struct Dealing {
  Groups groups;
  Division division;
  bool cuts_depth;
  int m;
  int steps;  // with Cut::rows
  int clusters;
  int* claimed;  // zero at first; null if there is a cluster for each unit

  __device__ int operator()(int group_rows) const {
    return division.units(cuts_depth ? m : group_rows);
  }
};

// One warp of each cluster.
class Dealer {
 public:
  __device__ Dealer(const Dealing& dealing, int cluster)
      : d_(dealing), directory_(dealing.groups, dealing), unit_(cluster) {}

  // Each lane may ask for another block's.
  [[nodiscard]] __device__ Task task(int rank) const {
    if (unit_ >= directory_.units()) return {.group = Task::kNoMore, .row = directory_.rows()};
    const Entry entry = directory_.find(unit_);
    const int rows = d_.cuts_depth ? d_.m : entry.rows;
    const TilePlace place = d_.division.place(rows, entry.unit, rank);
    const int steps = d_.cuts_depth ? ceil_div(entry.rows, kGroupRows) : d_.steps;
    return {.group = entry.group,
            .row = place.row + (d_.cuts_depth ? 0 : entry.first_row),
            .rows = place.rows,
            .column = place.column,
            .steps = steps,
            .first = entry.first_row,
            .lead = steps * kGroupRows - entry.rows,
            .sharing = place.sharing};
  }

  __device__ void claim_next() {
    if (d_.claimed != nullptr) {
      if (device::lane_index() == 0) unit_ = atomicAdd(d_.claimed, 1);
      unit_ = device::uniform(unit_);
    }
    unit_ += d_.clusters;
  }

 private:
  const Dealing& d_;
  Directory<Dealing> directory_;
  int unit_;
};

}  // namespace merganser::experts::hopper
