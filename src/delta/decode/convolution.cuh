#pragma once

#include <cstdint>

#include "delta/decode/gates.cuh"
#include "delta/decode/operands.cuh"
#include "delta/decode/step_problem.h"

namespace merganser::delta {

// The fused step's short convolution, one channel to a thread.
class StepConvolution {
 public:
  explicit StepConvolution(const StepProblem& p)
      : x_(p.qkv),
        weight_(p.conv_weight),
        bias_(p.conv_bias),
        history_(first_slot(p.conv_state)),
        slot_bytes_(p.conv_state.stride[0] * size_of(p.conv_state.dtype)),
        unused_taps_(kMaxConvWidth - p.conv_width) {}

  // One token's activation, rounded as x is; or 0 unless `wanted`. It reads the slot as the call
  // found it, so `saves`, which makes the slot end at this token, is for a channel's last use.
  [[nodiscard]] __device__ float activate(bool wanted, bool saves, int row, std::int64_t slot,
                                          int token, int channel) const {
    const auto remembered = [&](int i) {
      return history_.address(i, channel) + slot * slot_bytes_;
    };
    Bits x[kMaxConvWidth], weight[kMaxConvWidth];
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap) {
      const int w = tap - unused_taps_;
      const int position = token + tap - (kMaxConvWidth - 1);
      x[tap] = x_.load_at(wanted && w >= 0, position >= 0 ? x_.address(row, position, channel)
                                                          : remembered(token + w));
      weight[tap] = weight_.load_if(wanted && w >= 0, channel, w);
    }
    float sum = bias_.to_float(bias_.load_if(wanted, channel));
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap)
      sum += weight_.to_float(weight[tap]) * x_.to_float(x[tap]);
#pragma unroll
    for (int tap = 1; tap < kMaxConvWidth; ++tap) {
      const int i = tap - unused_taps_ - 1;
      x_.store_at(wanted && saves && i >= 0, remembered(i), x[tap]);
    }
    return x_.to_float(x_.rounded(sum * sigmoid(sum)));
  }

 private:
  Strided<3> x_;
  Strided<2> weight_;
  Strided<1> bias_;
  Strided<2> history_;  // of slot 0, in the dtype of x
  std::int64_t slot_bytes_;
  int unused_taps_;  // the oldest ones
};

}  // namespace merganser::delta
