#pragma once

#include <climits>
#include <cstdint>

#include "attention/paged/scheduler.h"
#include "device/reduce.cuh"

namespace merganser::attention::paged {

// By a whole warp: whether each request is at most one tile, within Plan::short_keys, and no token
// lies outside them.
__device__ inline bool all_are_short(const Problem& problem, const Plan& plan) {
  bool is_short = true;
#pragma unroll 1
  for (int entry = device::lane_index(); entry < problem.entries(); entry += kWarpSize) {
    const Request request = problem.request(entry);
    is_short &=
        request.in_order &&
        request.queries * problem.group <= (entry < problem.requests ? plan.tiling.rows : 0) &&
        min(request.keys, problem.window + request.queries) <= plan.short_keys;
  }
  return __all_sync(device::kAllLanes, is_short) != 0;
}

enum class From : std::uint8_t { first_unit, last_unit };

// Finds where a worker's share starts, so there is no planning pass: each lane measures a run of
// requests, and the warp searches one run in the same way. All lanes call it, and get the same
// answer. Then:
//
//   for (KvSplit work; scheduler.next(problem, plan, work);) ...
__device__ inline TileScheduler make_scheduler(const Problem& problem, const Plan& plan, int worker,
                                               From from = From::first_unit, int member = 0) {
  using device::kAllLanes;
  const int lane = device::lane_index();
  const int entries = problem.entries();
  std::int64_t share = 0;
  std::int64_t position = 0;
  std::int64_t start = 0;  // of request `first`
  int first = 0;
  int run = entries;
  bool in_order = true;
#pragma unroll 1
  do {
    run = ceil_div(run, kWarpSize);
    std::int64_t mine = 0;
    int shortest = INT_MAX;
    int longest = 0;
    const int own = first + lane * run;
#pragma unroll 1
    for (int entry = own; entry < min(own + run, entries); ++entry) {
      const Request request = problem.request(entry);
      const Workload load = plan.workload(problem, request);
      in_order &= request.in_order;
      mine += load.total();
      if (load.units > 0)
        shortest = min(shortest, load.length), longest = max(longest, load.length);
    }
    const std::int64_t end = start + device::inclusive_scan(mine);
    if (share == 0) {
      longest = __reduce_max_sync(kAllLanes, longest);
      const bool equal = __reduce_min_sync(kAllLanes, shortest) == longest;
      share = plan.share(__shfl_sync(kAllLanes, end, kWarpSize - 1), equal ? longest : 0);
      position = worker * share + (from == From::last_unit ? share - 1 : 0);
    }
    const int runs_before = __popc(__ballot_sync(kAllLanes, end <= position));
    if (runs_before > 0) start = __shfl_sync(kAllLanes, end, runs_before - 1);
    first += runs_before * run;
  } while (run > 1 && first < entries);
  return {worker, member, share, position, first, start, __all_sync(kAllLanes, in_order) != 0};
}

}  // namespace merganser::attention::paged
