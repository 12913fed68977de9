#pragma once

#include <climits>
#include <cstdint>

#include "attention/mask.h"
#include "device/warp.cuh"

namespace merganser::attention::dense::hopper::backward {

// How many of some queries have the segment ids of some keys.
enum class Match : std::uint8_t { none, some, all };

// The bounds of the segment ids of some rows. An id that is no int lifts them.
struct SegmentBounds {
  int lowest = 0;
  int highest = 0;

  // By a whole warp. Without segment ids, all rows have the same.
  __device__ __forceinline__ static SegmentBounds of(const Masks& masks, Rows side, int batch,
                                                     Range rows) {
    if (!masks.query_segments) return {};
    int lowest = INT_MAX;
    int highest = INT_MIN;
    // The same trips for all lanes, which keeps the loaders in uniform registers.
#pragma unroll 1
    for (int first = rows.begin; first < rows.end; first += kWarpSize) {
      const int row = min(first + device::lane_index(), rows.end - 1);
      const std::int64_t id = masks.segment(side, batch, row);
      const auto narrow = static_cast<int>(id);
      lowest = min(lowest, narrow == id ? narrow : INT_MIN);
      highest = max(highest, narrow == id ? narrow : INT_MAX);
    }
    return {__reduce_min_sync(device::kAllLanes, lowest),
            __reduce_max_sync(device::kAllLanes, highest)};
  }

  // In doubt, `some`.
  [[nodiscard]] __device__ Match match(SegmentBounds other) const {
    if (highest < other.lowest || other.highest < lowest) return Match::none;
    return lowest == highest && other.lowest == other.highest ? Match::all : Match::some;
  }
};

}  // namespace merganser::attention::dense::hopper::backward
