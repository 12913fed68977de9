#pragma once

#include <cstdint>

#include "moe/top_k/lane_slice.cuh"
#include "moe/top_k/row_group.cuh"

// The two sources of keys for a long row's radix selection. A source's for_each(visit) calls
// visit(key, present) in all lanes together, for the warp's keys and always in the same order.
namespace merganser::topk {

// Stores two words at a shared address, and steps past them. From C++, the compiler would spend
// further moves on each address.
__device__ inline void append_if(std::uint32_t condition, std::uint32_t& address, std::uint32_t low,
                                 std::uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.shared.v2.b32 [%0], {%2, %3};"
      "@p add.u32 %0, %0, 8; }"
      : "+r"(address)
      : "r"(condition), "r"(low), "r"(high)
      : "memory");
}

// Every element, read again from memory each time.
struct WholeRow {
  View<1> row;
  KeyFormat format;
  int first, stride, columns;  // the warp's first column, and the threads of the group

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int start = first; start < columns; start += kInFlight * stride) {
      const auto column = [&](int i) { return start + i * stride + lane_index(); };
      std::uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        bits[i] = device::load_bits(row, min(column(i), columns - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const OrderedBits ordered = to_ordered(device::bits_to_float(bits[i], row.dtype));
        visit(format.key(ordered, column(i)), column(i) < columns);
      }
    }
  }
};

// A key, as a test of floats. Ties pass a whole load at a time, and whatever beats a passing
// element passes.
struct Threshold {
  OrderedBits ordered;
  float with_ties, without_ties;  // a NaN lets everything pass
  int last_tie;

  __device__ Threshold(Key key, KeyFormat format)
      : ordered(min(static_cast<OrderedBits>(key >> 32) << format.dropped_bits, kOrderedInfinity)),
        with_ties(pinned(from_ordered(ordered))),
        without_ties(
            pinned(from_ordered(min(ordered + (1U << format.dropped_bits), kOrderedInfinity)))),
        last_tie(pinned(format.column(key))) {}

  [[nodiscard]] __device__ bool passes(float value, int load_column) const {
    return !(value < (load_column <= last_tie ? with_ties : without_ties));
  }

 private:
  // ptxas would rematerialise a value at every step, unless it came from a shuffle.
  template <typename T>
  __device__ static T pinned(T value) {
    return __shfl_sync(kAllLanes, value, 0);
  }
};

// A warp's elements that pass the threshold, in shared memory.
struct Candidates {
  Key* keys;  // until `close`, a value above its column
  int capacity;
  int count = 0;  // past the capacity, the list is of no use

  __device__ void add_passing(const LaneSlice<kStepLoads>& slice, const Threshold& threshold) {
    const unsigned passing = slice.passing(
        [&](int i) { return threshold.passes(slice.values[i], slice.column(i - i % kLoadWidth)); });
    if (!__any_sync(kAllLanes, passing != 0)) return;
    const int own = __popc(passing);
    const int inclusive = device::inclusive_scan(own);
    std::uint32_t next = device::shared_address(keys + (count + inclusive - own));
    count += __shfl_sync(kAllLanes, inclusive, kWarpSize - 1);
    if (count > capacity) return;
#pragma unroll
    for (int i = 0; i < slice.kSize; ++i)
      append_if(passing & 1U << i, next, slice.column(i), __float_as_uint(slice.values[i]));
  }

  // Only now do they become keys, for most elements never need one.
  [[nodiscard]] __device__ KeyCount close(KeyFormat format) const {
    __syncwarp();
    if (count > capacity) return {.overflowed = 1};
    OrderedBits highest = 0;
#pragma unroll 2
    for (int i = lane_index(); i < count; i += kWarpSize) {
      const OrderedBits ordered = to_ordered(__uint_as_float(keys[i] >> 32));
      keys[i] = format.key(ordered, static_cast<std::uint32_t>(keys[i]));
      highest = max(highest, ordered);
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

}  // namespace merganser::topk
