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

  // One channel of one token. Unless it is `wanted`, its activation is 0 and nothing is touched.
  struct Element {
    bool wanted;
    History history;
    int token;
    int channel;
  };

  // The inputs that an element's activation sees, the oldest first.
  struct Window {
    Bits x[kMaxConvWidth];
  };

  // Rounded as x is.
  [[nodiscard]] __device__ float activate(const Element& at, int row, Window& window) const {
    Bits weight[kMaxConvWidth];
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap) {
      const int w = tap - unused_taps_;
      const int position = at.token + tap - (kMaxConvWidth - 1);
      window.x[tap] =
          x_.load_at(at.wanted && w >= 0,
                     position >= 0 ? x_.address(row, position, at.channel)
                                   : remembered(at, at.history.first_column + at.token + w));
      weight[tap] = weight_.load_if(at.wanted && w >= 0, at.channel, w);
    }
    float sum = bias_.to_float(bias_.load_if(at.wanted, at.channel));
#pragma unroll
    for (int tap = 0; tap < kMaxConvWidth; ++tap)
      sum += weight_.to_float(weight[tap]) * x_.to_float(window.x[tap]);
    return x_.to_float(x_.rounded(sum * device::sigmoid(sum)));
  }

  // Updates the history, of which it overwrites only what later tokens do not need. It is for the
  // last pass over a channel's tokens.
  __device__ void save(bool saves, const Element& at, int tokens, const Window& window) const {
    const bool keeps_drafts = at.history.keeps_drafts;
#pragma unroll
    for (int tap = 1; tap < kMaxConvWidth; ++tap) {
      const int i = tap - unused_taps_ - 1;
      const bool due = at.token + 1 == tokens ? i >= 0 : keeps_drafts && i == 0;
      x_.store_at(at.wanted && saves && due, remembered(at, keeps_drafts ? at.token + i : i),
                  window.x[tap]);
    }
  }

 private:
  [[nodiscard]] __device__ std::uint64_t remembered(const Element& at, int column) const {
    return history_.address(column, at.channel) + at.history.slot * slot_bytes_;
  }

  Strided<3> x_;
  Strided<2> weight_;
  Strided<1> bias_;
  Strided<2> history_;  // of slot 0, in the dtype of x
  std::int64_t slot_bytes_;
  int unused_taps_;  // the oldest ones
};

}  // namespace merganser::delta::decode::sm80
