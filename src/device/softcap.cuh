#pragma once

#include "device/math.cuh"

namespace merganser::device {

// softcap tanh(logit / softcap)
__device__ inline float softcapped(float logit, float softcap) {
  return softcap * fast_tanh(logit * fast_reciprocal(softcap));
}

}  // namespace merganser::device
