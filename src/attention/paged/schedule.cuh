#pragma once

#include <climits>
#include <cstdint>

#include "attention/paged/schedule.h"
#include "device/warp.cuh"

namespace merganser::attention::paged {
namespace detail {

// The sum over this lane and those before it.
__device__ inline std::int64_t running_sum(std::int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const std::int64_t other = __shfl_up_sync(device::kAllLanes, value, distance);
    if (device::lane_index() >= distance) value += other;
  }
  return value;
}

}  // namespace detail

enum class From : std::uint8_t { first_unit, last_unit };

// Finds where a worker's share starts, so there is no planning pass: each lane measures a run of
// requests, and the warp reads one run again. All lanes call it, and get the same answer. Then:
//
//   for (Piece piece; walk.next(problem, plan, piece);) ...
__device__ inline Walk start_walk(const Problem& problem, const Plan& plan, int worker,
                                  From from = From::first_unit) {
  using device::kAllLanes;
  const int lane = device::lane_index();
  const int entries = problem.entries();
  const int run = ceil_div(entries, kWarpSize);

  std::int64_t mine = 0;
  int shortest = INT_MAX;
  int longest = 0;
#pragma unroll 1
  for (int entry = lane * run; entry < min(lane * run + run, entries); ++entry) {
    const Load load = plan.load(problem, problem.request(entry));
    mine += load.total();
    if (load.units > 0) shortest = min(shortest, load.length), longest = max(longest, load.length);
  }
  std::int64_t end = detail::running_sum(mine);
  longest = __reduce_max_sync(kAllLanes, longest);
  const bool equal = __reduce_min_sync(kAllLanes, shortest) == longest;
  const std::int64_t share =
      plan.share(__shfl_sync(kAllLanes, end, kWarpSize - 1), equal ? longest : 0);
  const std::int64_t position = worker * share + (from == From::last_unit ? share - 1 : 0);

  // How many lanes end before the position, and where the next one starts.
  std::int64_t start = 0;
  const auto skip_lanes = [&] {
    const int count = __popc(__ballot_sync(kAllLanes, end <= position));
    if (count > 0) start = __shfl_sync(kAllLanes, end, count - 1);
    return count;
  };
  int entry = skip_lanes() * run;
#pragma unroll 1
  for (int skipped = kWarpSize; run > 1 && skipped == kWarpSize && entry < entries;) {
    mine = entry + lane < entries ? plan.load(problem, problem.request(entry + lane)).total() : 0;
    end = start + detail::running_sum(mine);
    skipped = skip_lanes();
    entry += skipped;
  }
  return {problem, plan, worker, share, position, entry, start};
}

}  // namespace merganser::attention::paged
