#pragma once

#include <cstdint>

#include "delta/decode/problem.h"
#include "delta/decode/sm80/operands.cuh"
#include "device/activations.cuh"

namespace merganser::delta::decode::sm80 {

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

  // Where a row's history lies, and what becomes of it.
  struct History {
    std::int64_t slot;
    int first_column;
    bool keeps_drafts;  // then it moves on by one token, and all the new ones follow it
  };

  // One token's activation, rounded as x is; or 0 unless `wanted`. With `saves` it also updates the
  // history, of which it overwrites only what later tokens do not need. That is for the last pass
  // over a channel's tokens.
  [[nodiscard]] __device__ float activate(bool wanted, bool saves, int row, History history,
                                          int token, int tokens, int channel) const {
    const auto remembered = [&](int i) {
      return history_.address(i, channel) + history.slot * slot_bytes_;
    };
    Bits x[kMaxConvWidth], weight[kMaxConvWidth];
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap) {
      const int w = tap - unused_taps_;
      const int position = token + tap - (kMaxConvWidth - 1);
      x[tap] = x_.load_at(wanted && w >= 0, position >= 0
                                                ? x_.address(row, position, channel)
                                                : remembered(history.first_column + token + w));
      weight[tap] = weight_.load_if(wanted && w >= 0, channel, w);
    }
    float sum = bias_.to_float(bias_.load_if(wanted, channel));
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap)
      sum += weight_.to_float(weight[tap]) * x_.to_float(x[tap]);
#pragma unroll
    for (int tap = 1; tap < kMaxConvWidth; ++tap) {
      const int i = tap - unused_taps_ - 1;
      const bool due = token + 1 == tokens ? i >= 0 : history.keeps_drafts && i == 0;
      x_.store_at(wanted && saves && due, remembered(history.keeps_drafts ? token + i : i), x[tap]);
    }
    return x_.to_float(x_.rounded(sum * device::sigmoid(sum)));
  }

 private:
  Strided<3> x_;
  Strided<2> weight_;
  Strided<1> bias_;
  Strided<2> history_;  // of slot 0, in the dtype of x
  std::int64_t slot_bytes_;
  int unused_taps_;  // the oldest ones
};

}  // namespace merganser::delta::decode::sm80
