#pragma once

#include "moe/top_k/warp_reduce.cuh"

namespace merganser::topk {

// From a logit of one token to its score.
struct ScoreFunction {
  bool softmax;
  float largest = 0;  // of the token's logits, for a softmax
  float inverse_sum = 1;

  __device__ float operator()(float logit) const {
    const float power = device::fast_exp2((softmax ? logit - largest : -logit) * device::kLog2E);
    // Were the product fused into some sums and not others, equal logits could part.
    return softmax ? __fmul_rn(power, inverse_sum) : device::fast_reciprocal(1 + power);
  }
};

struct SqrtSoftplus {
  // Below this, softplus(x) is exp(x) in float32, and would underflow long before its root.
  static constexpr float kTail = -20;

  __device__ float operator()(float logit) const {
    const bool in_tail = logit < kTail;
    const float power = expf(in_tail ? logit / 2 : -fabsf(logit));
    return in_tail ? power : sqrtf(fmaxf(logit, 0) + log1pf(power));
  }

  [[nodiscard]] __device__ float slope(float logit) const {
    const float score = (*this)(logit);
    return logit < kTail ? score / 2 : 1 / (2 * score * (1 + expf(-logit)));
  }
};

}  // namespace merganser::topk
