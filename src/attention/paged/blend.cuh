#pragma once

#include <cmath>

#include "attention/paged/schedule.h"
#include "device/math.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention::paged {

// Eight channels of one row's attention over several sets of keys, from its results over each.
class Blend {
 public:
  __device__ explicit Blend(Unit unit) : unit_(unit) {}

  // A result that saw no key is left out, whatever its values are.
  template <typename Values>
  __device__ void add(RowTotal total, const Values& values) {
    add_weighted(total, values, total.sum);
  }

  // By the whole warp.
  __device__ void add_from_lane_above(int distance) {
    const auto other = [&](float mine) {
      return __shfl_down_sync(device::kAllLanes, mine, distance);
    };
    float sums[kVectorWidth];
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) sums[i] = other(sums_[i]);
    add_weighted({other(total_.maximum), other(total_.sum)}, sums, 1);
  }

  // After all of the row's keys.
  __device__ void add_sink(const Problem& problem, const Request& request, int head) {
    if (!problem.has_sinks(request)) return;
    total_.maximum = __fmul_rn(total_.maximum, unit_.natural);
    unit_ = Unit::of(1);
    add(of_lse(device::load_float(problem.sinks, head)), device::Vector<float>{});
  }

  // In natural units.
  __device__ static RowTotal of_lse(float lse) { return {lse, lse == -INFINITY ? 0.0F : 1.0F}; }

  [[nodiscard]] __device__ RowTotal total() const { return total_; }

  template <typename T>
  [[nodiscard]] __device__ device::Vector<T> values() const {
    const float factor = total_.sum == 0 ? 0 : device::fast_reciprocal(total_.sum);
    return device::Vector<T>::from([&](int i) { return sums_[i] * factor; });
  }

  // `lses` may be absent.
  template <typename T, typename Index>
  __device__ void store(const View<4>& out, const View<3>& lses, Index batch, Index token,
                        Index head, int channel, bool wanted = true) const {
    device::store_aligned_if(wanted, values<T>(), out.at<T>(batch, token, head) + channel);
    if (wanted && lses && channel == 0)
      *lses.at<float>(batch, token, head) = fmaf(total_.maximum, unit_.natural, __logf(total_.sum));
  }

 private:
  template <typename Values>
  __device__ void add_weighted(RowTotal other, const Values& values, float weight) {
    if (other.sum == 0) return;
    const float top = fmaxf(total_.maximum, other.maximum);
    const float old_factor = device::fast_exp2((total_.maximum - top) * unit_.base2);
    const float factor = device::fast_exp2((other.maximum - top) * unit_.base2);
    total_ = {top, total_.sum * old_factor + other.sum * factor};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      sums_[i] = sums_[i] * old_factor + values[i] * (weight * factor);
  }

  Unit unit_;
  RowTotal total_{-INFINITY, 0};
  float sums_[kVectorWidth]{};
};

}  // namespace merganser::attention::paged
