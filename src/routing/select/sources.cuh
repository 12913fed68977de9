#pragma once

#include "routing/select/append.cuh"
#include "routing/select/runs.cuh"
#include "routing/select/team.cuh"

// Where a long row's winners are looked for. A source's for_each(visit) calls visit(key, present)
// in all lanes together, for the warp's share of the keys and always in the same order.
namespace merganser::selection {

// Every element, read again from memory each time.
struct WholeRow {
  View<1> row;
  KeyFormat format;
  int first, gap, columns;  // the warp's first column, and the threads of the team

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int start = first; start < columns; start += kInFlight * gap) {
      const auto column = [&](int i) { return start + i * gap + lane_index(); };
      std::uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        bits[i] = device::load_bits(row, min(column(i), columns - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Level level = level_of(device::bits_to_float(bits[i], row.dtype));
        visit(format.key(level, column(i)), column(i) < columns);
      }
    }
  }
};

// A key, as a test of floats. Ties pass in whole runs, and whatever beats a passing element passes.
struct Bar {
  Level level;
  float with_ties, without_ties;  // a NaN bars nothing
  int last_tie;

  __device__ Bar(Key key, KeyFormat format)
      : level(min(static_cast<Level>(key >> 32) << format.dropped_bits, kInfinityLevel)),
        with_ties(kept(value_of(level))),
        without_ties(kept(value_of(min(level + (1U << format.dropped_bits), kInfinityLevel)))),
        last_tie(kept(format.column(key))) {}

  [[nodiscard]] __device__ bool passes(float value, int run_column) const {
    return !(value < (run_column <= last_tie ? with_ties : without_ties));
  }

 private:
  // The assembler would work a value out again at every step, unless it came from a shuffle.
  template <typename T>
  __device__ static T kept(T value) {
    return __shfl_sync(kAllLanes, value, 0);
  }
};

// The elements of a warp's share that pass a bar, in shared memory.
struct Candidates {
  Key* keys;  // until `close`, a value above its column
  int capacity;
  int count = 0;  // past the capacity, the list is of no use

  __device__ void add_passing(const Runs<kStepRuns>& runs, const Bar& bar) {
    const unsigned passing = runs.passing(
        [&](int i) { return bar.passes(runs.values[i], runs.column(i - i % kRunLength)); });
    if (!__any_sync(kAllLanes, passing != 0)) return;
    const int own = __popc(passing);
    const int through = running_sum(own);
    std::uint32_t next = device::shared_address(keys + (count + through - own));
    count += __shfl_sync(kAllLanes, through, kWarpSize - 1);
    if (count > capacity) return;
#pragma unroll
    for (int i = 0; i < runs.kSize; ++i)
      append_if(passing & 1U << i, next, runs.column(i), __float_as_uint(runs.values[i]));
  }

  // Only now do they become keys, for most elements never need one.
  [[nodiscard]] __device__ Report close(KeyFormat format) const {
    __syncwarp();
    if (count > capacity) return {.incomplete = 1};
    Level highest = 0;
#pragma unroll 2
    for (int i = lane_index(); i < count; i += kWarpSize) {
      const Level level = level_of(__uint_as_float(keys[i] >> 32));
      keys[i] = format.key(level, static_cast<std::uint32_t>(keys[i]));
      highest = max(highest, level);
    }
    return {.count = count, .highest = __reduce_max_sync(kAllLanes, highest)};
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 2
    for (int start = 0; start < count; start += kWarpSize) {
      const int i = start + lane_index();
      visit(i < count ? keys[i] : 0, i < count);
    }
  }
};

}  // namespace merganser::selection
