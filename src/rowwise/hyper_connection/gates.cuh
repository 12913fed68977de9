#pragma once

#include "device/activations.cuh"
#include "device/convert.cuh"
#include "device/reduce.cuh"
#include "rowwise/hyper_connection/problem.h"

// From a token's statistics to its coefficients, by a whole warp.
namespace merganser::rowwise::hyper {

__device__ inline float from_lane(float value, int lane) {
  return __shfl_sync(device::kAllLanes, value, lane);
}

// The scale and the bias of one logit.
struct Affine {
  float scale, bias;

  __device__ Affine(const ReadInputs& p, int logit)
      : scale(device::load_float(p.scale, scale_of(logit))),
        bias(device::load_float(p.bias, logit)) {}

  __device__ float operator()(float statistic) const { return fmaf(statistic, scale, bias); }
};

// The matrix mix, with an entry in each lane. Both halves of the warp hold the same.
class Sinkhorn {
 public:
  // Lane n has logit n.
  __device__ Sinkhorn(const ReadInputs& p, float logit) : eps_(p.eps), steps_(steps(p)) {
    const float own = from_lane(logit, kFirstMix + entry());
    const float power = device::fast_exp2((own - device::quad_max(own)) * device::kLog2E);
    softmax_ = power * device::fast_reciprocal(device::quad_sum(power));
  }

  // Each normalises the columns or the rows, and the first and the last the columns.
  MERGANSER_HOST_DEVICE static int steps(const ReadInputs& p) { return 2 * p.iterations - 1; }
  __device__ static int entry() { return device::lane_index() % kMixes; }

  // Calls keep(step, entry) before each step.
  __device__ float mix(auto keep) const {
    float x = softmax_ + eps_;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      keep(step, x);
      x *= device::fast_reciprocal(line_sum(x, step) + eps_);
    }
    return x;
  }

  // The gradient of the entry's logit. kept(step) gives what `mix` kept.
  __device__ float pull_back(float gradient, auto kept) const {
#pragma unroll 1
    for (int step = steps_ - 1; step >= 0; --step) {
      const float x = kept(step);
      const float factor = device::fast_reciprocal(line_sum(x, step) + eps_);
      gradient = factor * (gradient - factor * line_sum(gradient * x, step));
    }
    return softmax_ * (gradient - device::quad_sum(gradient * softmax_));
  }

 private:
  // The steps form one long chain, and three shuffles at once take less time than two in a row.
  __device__ static float line_sum(float x, int step) {
    const int distance = step % 2 == 0 ? kStreams : 1;
    return (x + device::shuffle_xor(x, distance)) +
           (device::shuffle_xor(x, 2 * distance) + device::shuffle_xor(x, 3 * distance));
  }

  float eps_;
  int steps_;
  float softmax_;
};

// The streams' sum, weighted by four coefficients.
template <typename Vector>
__device__ Vector combined(const Vector (&streams)[kStreams], const float (&by)[kStreams]) {
  return Vector::from([&](int i) {
    float sum = by[0] * streams[0][i];
#pragma unroll
    for (int j = 1; j < kStreams; ++j) sum = fmaf(by[j], streams[j][i], sum);
    return sum;
  });
}

}  // namespace merganser::rowwise::hyper
