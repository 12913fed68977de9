#pragma once

#include "device/reduce.cuh"
#include "gemm/grouped/problem.h"

namespace merganser::matmul::grouped {

// A unit of work, as the group that it belongs to sees it.
struct GroupEntry {
  int group;
  int first_row;
  int rows;
  int unit;  // among those of the group
};

// Numbers the units of work through all groups, where one of so many rows has count(rows) of them.
// A warp keeps it in registers, so there is no planning pass: each lane knows where its run of
// groups ends, and a search reads one run again. All lanes make each call, and get the same answer.
template <typename Count>
class GroupScan {
 public:
  __device__ GroupScan(const Groups& groups, const Count& count)
      : groups_(groups), count_(count), run_(ceil_div(groups.count, kWarpSize)) {
    const int first = device::lane_index() * run_;
    int rows = 0;
#pragma unroll 4
    for (int i = 0; i < run_; ++i) rows = add_rows(rows, size(first + i));
    end_row_ = scan_rows(0, rows);
    int units = 0;
    int row = preceding(end_row_, 0);
#pragma unroll 4
    for (int i = 0; i < run_; ++i) {
      const int end = add_rows(row, size(first + i));
      units += first + i < groups.count ? count(end - row) : 0;
      row = end;
    }
    end_unit_ = scan_units(0, has_bad_sizes() ? 0 : units);
  }

  [[nodiscard]] __device__ int units() const { return of_lane(end_unit_, kWarpSize - 1); }
  // Where the last group ends. Bad sizes give one past the last row, and no units.
  [[nodiscard]] __device__ int rows() const { return of_lane(end_row_, kWarpSize - 1); }
  [[nodiscard]] __device__ bool has_bad_sizes() const { return rows() > groups_.rows; }

  // For a unit below units().
  [[nodiscard]] __device__ GroupEntry find(int unit) const {
    const int run = __popc(__ballot_sync(device::kAllLanes, end_unit_ <= unit));
    int row_before = of_lane(preceding(end_row_, 0), run);
    int unit_before = of_lane(preceding(end_unit_, 0), run);
#pragma unroll 1
    for (int first = run * run_;; first += kWarpSize) {
      const int end_row = scan_rows(row_before, size(first + device::lane_index()));
      const int row = preceding(end_row, row_before);
      const int end_unit = scan_units(unit_before, count_(end_row - row));
      if (const unsigned later = __ballot_sync(device::kAllLanes, end_unit > unit)) {
        const int lane = __ffs(static_cast<int>(later)) - 1;
        return {.group = first + lane,
                .first_row = of_lane(row, lane),
                .rows = of_lane(end_row - row, lane),
                .unit = unit - of_lane(preceding(end_unit, unit_before), lane)};
      }
      row_before = of_lane(end_row, kWarpSize - 1);
      unit_before = of_lane(end_unit, kWarpSize - 1);
    }
  }

 private:
  // Sizes and their sums saturate one past the last row, and so does a negative size.
  [[nodiscard]] __device__ int size(int group) const {
    const std::uint64_t given = group < groups_.count ? groups_.size(group) : 0;
    const int limit = groups_.rows + 1;
    return static_cast<int>(min(given, static_cast<std::uint64_t>(limit)));
  }
  [[nodiscard]] __device__ int add_rows(int a, int b) const {
    return a + min(b, groups_.rows + 1 - a);
  }

  [[nodiscard]] __device__ int scan_rows(int before, int mine) const {
    const auto add = [&](int a, int b) { return add_rows(a, b); };
    return add(before, device::inclusive_scan(mine, add));
  }
  __device__ static int scan_units(int before, int mine) {
    return before + device::inclusive_scan(mine);
  }

  __device__ static int of_lane(int value, int lane) {
    return __shfl_sync(device::kAllLanes, value, lane);
  }
  // The value of the lane before, or `first` in the first.
  __device__ static int preceding(int value, int first) {
    const int other = __shfl_up_sync(device::kAllLanes, value, 1);
    return device::lane_index() == 0 ? first : other;
  }

  const Groups& groups_;
  const Count& count_;
  int run_;
  int end_row_;
  int end_unit_;
};

}  // namespace merganser::matmul::grouped
