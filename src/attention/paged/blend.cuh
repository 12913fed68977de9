#pragma once

#include <cmath>

#include "device/math.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention::paged {

// Eight channels of one row's attention over several sets of keys, from its results over each.
struct Blend {
  float peak = -INFINITY;  // the largest log-sum-exp so far
  float weight = 0;
  float sum[kVectorWidth]{};

  // A result that saw no key is left out, whatever its values are.
  template <typename Values>
  __device__ void add(float lse, const Values& values, float own_weight = 1) {
    if (lse == -INFINITY) return;
    const float top = fmaxf(peak, lse);
    const float old_factor = device::fast_exp2((peak - top) * device::kLog2E);
    const float factor = device::fast_exp2((lse - top) * device::kLog2E);
    peak = top;
    weight = weight * old_factor + own_weight * factor;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) sum[i] = sum[i] * old_factor + values[i] * factor;
  }

  // By the whole warp.
  __device__ void add_from_lane_above(int distance) {
    const auto other = [&](float mine) {
      return __shfl_down_sync(device::kAllLanes, mine, distance);
    };
    float sums[kVectorWidth];
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) sums[i] = other(sum[i]);
    add(other(peak), sums, other(weight));
  }

  template <typename T>
  [[nodiscard]] __device__ device::Vector<T> values() const {
    const float factor = weight == 0 ? 0 : device::fast_reciprocal(weight);
    return device::Vector<T>::from([&](int i) { return sum[i] * factor; });
  }

  [[nodiscard]] __device__ float lse() const { return peak + __logf(weight); }

  // `lses` may be absent.
  template <typename T, typename Index>
  __device__ void store(const View<4>& out, const View<3>& lses, Index batch, Index token,
                        Index head, int channel) const {
    device::store_aligned_if(true, values<T>(), out.at<T>(batch, token, head) + channel);
    if (lses && channel == 0) *lses.at<float>(batch, token, head) = lse();
  }
};

}  // namespace merganser::attention::paged
