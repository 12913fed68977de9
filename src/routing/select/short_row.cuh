#pragma once

#include <cstdint>

#include "routing/select/lanes.cuh"
#include "routing/select/runs.cuh"

// Selection by one warp, from a row in its registers.
namespace merganser::selection {

inline constexpr int kShortRowWarps = 4;  // in a block

template <int kRuns>
class ShortRow : public Runs<kRuns> {
 public:
  using Runs<kRuns>::kSize;
  using Runs<kRuns>::values;

  static constexpr int kMaxCandidates = 128;
  static constexpr int kRankedAtOnce = 6;

  struct alignas(16) Storage {
    float row[kSize * kWarpSize];  // for reading by a column that is known only at run time
    Key candidates[kMaxCandidates + kRankedAtOnce];
    std::uint16_t winners[kSize * kWarpSize];
    int listed;
  };

  __device__ ShortRow(Storage& storage, int columns) : Runs<kRuns>(0, columns), storage_(storage) {}

  [[nodiscard]] __device__ float own_largest() const {
    float largest = values[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) largest = device::max_keeping_nan(largest, values[i]);
    return largest;
  }

  // Shows `values` to every lane, through `at`.
  __device__ void publish() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize; i += kRunLength) {
      *reinterpret_cast<float4*>(storage_.row + this->column(i)) = {values[i], values[i + 1],
                                                                    values[i + 2], values[i + 3]};
    }
    __syncwarp();
  }
  [[nodiscard]] __device__ float at(int column) const { return storage_.row[column]; }

  // Finds the k largest, whose columns `winner` then gives in order.
  __device__ void select(int k) {
    __builtin_assume(k > 0);
    if (lane_index() == 0) storage_.listed = 0;
    publish();
    const float bar = bar_for(k);
    const unsigned passing = this->passing([&](int i) { return !(values[i] < bar); });
    const int count = lanes_sum(__popc(passing));
    __builtin_assume(count > 0);
    if (count <= kMaxCandidates) [[likely]] {
      list(passing, count);
      rank_listed(count);
    } else {
      take_one_by_one(k);
    }
    __syncwarp();
  }
  [[nodiscard]] __device__ int winner(int place) const { return storage_.winners[place]; }

 private:
  // At least k elements reach the k-th of the lanes' largest, and usually few more. It is a NaN,
  // which bars nothing, if they have fewer than k values between them.
  [[nodiscard]] __device__ float bar_for(int k) const {
    Level own = level_of(own_largest());
    Level bar = 0;
#pragma unroll 4
    for (int round = 0; round < k; ++round) {
      bar = __reduce_max_sync(kAllLanes, own);
      if (own == bar) own = 0;
    }
    return value_of(bar);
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

  // A candidate's place is the number of better ones.
  __device__ void rank_listed(int count) {
#pragma unroll 1
    for (int own = lane_index(); own < count; own += kWarpSize) {
      const Key key = storage_.candidates[own];
      int place = 0;
#pragma unroll 1
      for (int other = 0; other < count; other += kRankedAtOnce) {
        const auto* pairs = reinterpret_cast<const ulonglong2*>(storage_.candidates + other);
#pragma unroll
        for (int i = 0; i < kRankedAtOnce / 2; ++i) {
          const ulonglong2 pair = pairs[i];
          place += int{pair.x > key} + int{pair.y > key};
        }
      }
      storage_.winners[place] = column_of(key);
    }
  }

  // For a row full of ties, or a large k.
  __device__ void take_one_by_one(int k) {
    Key ceiling = ~Key{0};
#pragma unroll 1
    for (int place = 0; place < k; ++place) {
      Key best = 0;
#pragma unroll 1
      for (int column = lane_index(); column < this->columns; column += kWarpSize) {
        const Key key = key_of(at(column), column);
        if (key <= ceiling && key > best) best = key;
      }
      best = lanes_max(best);
      if (lane_index() == 0) storage_.winners[place] = column_of(best);
      ceiling = best - 1;
    }
  }

  Storage& storage_;
};

// Calls visit.operator()<kRuns, kAligned>() with enough runs for a warp to hold a row.
template <typename Visit>
void dispatch_short_row(int columns, bool aligned, Visit visit) {
  constexpr int kMaxRuns = kMaxShortColumns / (kWarpSize * kRunLength);
  const int runs = ceil_div(columns, kWarpSize * kRunLength);
  if (!aligned) return visit.template operator()<kMaxRuns, false>();
  if (runs <= 2) return visit.template operator()<2, true>();
  if (runs <= 4) return visit.template operator()<4, true>();
  visit.template operator()<kMaxRuns, true>();
}

}  // namespace merganser::selection
