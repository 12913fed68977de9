#pragma once

#include <cmath>

#include "attention/common/batch.h"
#include "attention/common/softmax.cuh"
#include "device/math.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention {

// Eight channels of one row's attention over several sets of keys, from its results over each.
class SoftmaxCombine {
 public:
  __device__ explicit SoftmaxCombine(LogitUnit unit) : unit_(unit) {}

  // A result that saw no key is left out, whatever its values are.
  template <typename Values>
  __device__ void add(SoftmaxStats stats, const Values& values) {
    add_weighted(stats, values, stats.sum);
  }

  // By the whole warp.
  __device__ void add_from_lane_above(int distance) {
    const auto other = [&](float mine) {
      return __shfl_down_sync(device::kAllLanes, mine, distance);
    };
    float acc[kVectorWidth];
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) acc[i] = other(acc_[i]);
    add_weighted({other(stats_.maximum), other(stats_.sum)}, acc, 1);
  }

  // After all of the row's keys, for a paged::Problem.
  template <typename Problem>
  __device__ void add_sink(const Problem& problem, const Request& request, int head) {
    if (!problem.has_sinks(request)) return;
    stats_.maximum = __fmul_rn(stats_.maximum, unit_.natural);
    unit_ = LogitUnit::of(1);
    add(of_lse(device::load_float(problem.sinks, head)), device::Vector<float>{});
  }

  // In natural units.
  __device__ static SoftmaxStats of_lse(float lse) { return {lse, lse == -INFINITY ? 0.0F : 1.0F}; }

  [[nodiscard]] __device__ SoftmaxStats stats() const { return stats_; }

  template <typename T>
  [[nodiscard]] __device__ device::Vector<T> values() const {
    const float factor = stats_.sum == 0 ? 0 : device::fast_reciprocal(stats_.sum);
    return device::Vector<T>::from([&](int i) { return acc_[i] * factor; });
  }

  // `lses` may be absent.
  template <typename T, typename Index>
  __device__ void store(const View<4>& out, const View<3>& lses, Index batch, Index token,
                        Index head, int channel, bool wanted = true) const {
    device::store_aligned_if(wanted, values<T>(), out.at<T>(batch, token, head) + channel);
    if (wanted && lses && channel == 0)
      *lses.at<float>(batch, token, head) = fmaf(stats_.maximum, unit_.natural, __logf(stats_.sum));
  }

 private:
  template <typename Values>
  __device__ void add_weighted(SoftmaxStats other, const Values& values, float weight) {
    if (other.sum == 0) return;
    const float maximum = fmaxf(stats_.maximum, other.maximum);
    const float old_factor = device::fast_exp2((stats_.maximum - maximum) * unit_.base2);
    const float factor = device::fast_exp2((other.maximum - maximum) * unit_.base2);
    stats_ = {maximum, stats_.sum * old_factor + other.sum * factor};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      acc_[i] = acc_[i] * old_factor + values[i] * (weight * factor);
  }

  LogitUnit unit_;
  SoftmaxStats stats_{-INFINITY, 0};
  float acc_[kVectorWidth]{};
};

}  // namespace merganser::attention
