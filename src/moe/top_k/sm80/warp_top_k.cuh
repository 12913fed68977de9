#pragma once

#include <cstdint>

#include "moe/top_k/lane_slice.cuh"
#include "moe/top_k/warp_reduce.cuh"

// Top-k by one warp, of a row in its registers: filter by a threshold, then rank by counting.
namespace merganser::topk {

inline constexpr int kShortRowWarps = 4;  // in a block

template <int kLoads>
class WarpTopK : public LaneSlice<kLoads> {
 public:
  using LaneSlice<kLoads>::kSize;
  using LaneSlice<kLoads>::values;

  static constexpr int kMaxCandidates = 128;
  static constexpr int kRankedAtOnce = 6;

  struct alignas(16) Storage {
    float row[kSize * kWarpSize];  // for reading by a column that is known only at run time
    Key candidates[kMaxCandidates + kRankedAtOnce];
    std::uint16_t selected[kSize * kWarpSize];
    int listed;
  };

  __device__ WarpTopK(Storage& storage, int columns)
      : LaneSlice<kLoads>(0, columns), storage_(storage) {}

  [[nodiscard]] __device__ float lane_max() const {
    float largest = values[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) largest = device::max_keeping_nan(largest, values[i]);
    return largest;
  }

  // Shows `values` to every lane, through `at`.
  __device__ void publish() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize; i += kLoadWidth) {
      *reinterpret_cast<float4*>(storage_.row + this->column(i)) = {values[i], values[i + 1],
                                                                    values[i + 2], values[i + 3]};
    }
    __syncwarp();
  }
  [[nodiscard]] __device__ float at(int column) const { return storage_.row[column]; }

  // Finds the k largest, whose columns `selected` then gives in order.
  __device__ void select(int k) {
    __builtin_assume(k > 0);
    if (lane_index() == 0) storage_.listed = 0;
    publish();
    const float threshold = threshold_for(k);
    const unsigned passing = this->passing([&](int i) { return !(values[i] < threshold); });
    const int count = warp_sum(__popc(passing));
    __builtin_assume(count > 0);
    if (count <= kMaxCandidates) [[likely]] {
      list(passing, count);
      rank_listed(count);
    } else {
      select_by_repeated_max(k);
    }
    __syncwarp();
  }
  [[nodiscard]] __device__ int selected(int slot) const { return storage_.selected[slot]; }

 private:
  // At least k elements reach the k-th of the lanes' largest, and usually few more. It is a NaN,
  // which lets everything pass, if they have fewer than k values between them.
  [[nodiscard]] __device__ float threshold_for(int k) const {
    OrderedBits own = to_ordered(lane_max());
    OrderedBits threshold = 0;
#pragma unroll 4
    for (int round = 0; round < k; ++round) {
      threshold = __reduce_max_sync(kAllLanes, own);
      if (own == threshold) own = 0;
    }
    return from_ordered(threshold);
  }

  // In any order, which the ranking then undoes.
  __device__ void list(unsigned passing, int count) {
    if (lane_index() < kRankedAtOnce) storage_.candidates[count + lane_index()] = 0;
    if (passing != 0) {
      Key* next = storage_.candidates + atomicAdd(&storage_.listed, __popc(passing));
#pragma unroll 1
      while (passing != 0) {
        const int i = 31 - __clz(passing);
        passing ^= 1U << i;
        *next++ = key_of(at(this->column(i)), this->column(i));
      }
    }
    __syncwarp();
  }

  // A candidate's slot is the number of better ones.
  __device__ void rank_listed(int count) {
#pragma unroll 1
    for (int own = lane_index(); own < count; own += kWarpSize) {
      const Key key = storage_.candidates[own];
      int slot = 0;
#pragma unroll 1
      for (int other = 0; other < count; other += kRankedAtOnce) {
        const auto* pairs = reinterpret_cast<const ulonglong2*>(storage_.candidates + other);
#pragma unroll
        for (int i = 0; i < kRankedAtOnce / 2; ++i) {
          const ulonglong2 pair = pairs[i];
          slot += int{pair.x > key} + int{pair.y > key};
        }
      }
      storage_.selected[slot] = column_of(key);
    }
  }

  // For a row full of ties, or a large k.
  __device__ void select_by_repeated_max(int k) {
    Key ceiling = ~Key{0};
#pragma unroll 1
    for (int slot = 0; slot < k; ++slot) {
      Key best = 0;
#pragma unroll 1
      for (int column = lane_index(); column < this->columns; column += kWarpSize) {
        const Key key = key_of(at(column), column);
        if (key <= ceiling && key > best) best = key;
      }
      best = warp_max(best);
      if (lane_index() == 0) storage_.selected[slot] = column_of(best);
      ceiling = best - 1;
    }
  }

  Storage& storage_;
};

// Calls visit.operator()<kLoads, kAligned>() with enough loads for a warp to hold a row.
template <typename Visit>
void dispatch_short_row(int columns, bool aligned, Visit visit) {
  constexpr int kMaxLoads = kMaxShortColumns / (kWarpSize * kLoadWidth);
  const int loads = ceil_div(columns, kWarpSize * kLoadWidth);
  if (!aligned) return visit.template operator()<kMaxLoads, false>();
  if (loads <= 2) return visit.template operator()<2, true>();
  if (loads <= 4) return visit.template operator()<4, true>();
  visit.template operator()<kMaxLoads, true>();
}

}  // namespace merganser::topk
