#pragma once

#include "delta/kda_backward/problem.h"
#include "device/activations.cuh"
#include "device/math.cuh"

namespace merganser::delta::kda_backward {

// The gradient of a token's beta, as it was given. U is beta times the token's residual, so the
// gradient is Y . U / beta. `expanded` is the same with the residual written out as v less what the
// key recalls. That cancels when a token repeats, so it serves only where beta is all but zero.
__device__ inline float beta_gradient(const KdaProblem& p, float raw_beta, float solved_product,
                                      float expanded) {
  if (p.beta_sigmoid) return solved_product * device::sigmoid(-raw_beta);
  return fabsf(raw_beta) > 0x1p-16F ? solved_product * device::fast_reciprocal(raw_beta) : expanded;
}

}  // namespace merganser::delta::kda_backward
