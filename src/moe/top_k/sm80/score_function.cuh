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

}  // namespace merganser::topk
