#pragma once

#include "delta/convolution/problem.h"
#include "delta/convolution/sm80/vector.cuh"
#include "device/activations.cuh"

// The arithmetic that all three kernels share, which is why prefill and decode agree bit for bit.
namespace merganser::delta::convolution::sm80 {

// Three neighbouring positions, oldest first.
template <int kChannels>
struct Window {
  Floats<kChannels> entries[kHistory];

  // From channels_at(-3), channels_at(-2) and channels_at(-1).
  __device__ static Window load(int channel, const auto& channels_at) {
    const Fetched<kChannels> oldest(channels_at(-3), channel);
    const Fetched<kChannels> middle(channels_at(-2), channel);
    const Fetched<kChannels> newest(channels_at(-1), channel);
    return {{oldest.floats(), middle.floats(), newest.floats()}};
  }

  __device__ static Window before(int position, const Sequence& sequence, const Inputs& p,
                                  int channel) {
    return load(channel, [&](int offset) { return p.input_at(sequence, position + offset); });
  }

  __device__ static Window of_state(const View<3>& states, const Sequence& sequence,
                                    const Inputs& p, int channel) {
    return load(channel, [&](int offset) { return p.in_state(states, sequence, offset); });
  }

  __device__ void store(int channel, const auto& channels_at) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      store_channels(entries[i], channels_at(i - kHistory), channel);
  }

  __device__ void store_state(const View<3>& states, const Sequence& sequence, const Inputs& p,
                              int channel) const {
    store(channel, [&](int offset) { return p.in_state(states, sequence, offset); });
  }

  // What a tap meets when the filter ends at the token after the window.
  __device__ Floats<kChannels> under(int tap, const Floats<kChannels>& token) const {
    return tap < kHistory ? entries[tap] : token;
  }

  __device__ void push(const Floats<kChannels>& token) {
    *this = {{entries[1], entries[2], token}};
  }
};

// A narrower filter has the last of the four taps. The others are skipped, for a zero weight would
// let a NaN reach further than the filter does.
template <int kChannels>
class Filter {
 public:
  __device__ Filter(const Inputs& p, int channel) : width_(p.taps), silu_(p.silu) {
    const Fetched<kChannels> bias(p.bias, channel);
    device::dispatch_float(p.weight.dtype, [&]<typename T>(std::type_identity<T>) {
      load_taps<T>(p.weight, channel);
    });
    bias_ = bias.floats();
  }

  __device__ Floats<kChannels> output(const Window<kChannels>& window,
                                      const Floats<kChannels>& token) const {
    Floats<kChannels> sum = filtered(window, token);
    if (!silu_) return sum;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum[i] *= device::sigmoid(sum[i]);
    return sum;
  }

  // The gradient before the activation, from that of the output.
  __device__ Floats<kChannels> through_activation(Floats<kChannels> gradient,
                                                  const Window<kChannels>& window,
                                                  const Floats<kChannels>& token) const {
    if (!silu_) return gradient;
    const Floats<kChannels> sum = filtered(window, token);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float gate = device::sigmoid(sum[i]);
      gradient[i] = __fmul_rn(gradient[i] * gate, fmaf(sum[i], 1 - gate, 1));
    }
    return gradient;
  }

  // sum + weight[tap] * values
  __device__ Floats<kChannels> add_tap(Floats<kChannels> sum, int tap,
                                       const Floats<kChannels>& values) const {
    if (!has(tap)) return sum;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum[i] = fmaf(taps_[tap][i], values[i], sum[i]);
    return sum;
  }

 private:
  // Every filter has the last two.
  __device__ bool has(int tap) const { return tap >= kMaxTaps - 2 || tap >= kMaxTaps - width_; }

  template <typename T>
  __device__ void load_taps(const View<2>& weight, int channel) {
    if (width_ == kMaxTaps && weight.rows_aligned(kMaxTaps * sizeof(T))) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const Floats<kMaxTaps> row = load_vector<kMaxTaps>(weight.at<T>(channel + i)).floats();
#pragma unroll
        for (int tap = 0; tap < kMaxTaps; ++tap) taps_[tap][i] = row[tap];
      }
      return;
    }
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      const T* address = weight.at<T>(channel, max(tap - (kMaxTaps - width_), 0));
#pragma unroll
      for (int i = 0; i < kChannels; ++i, address += weight.stride[0])
        taps_[tap][i] = static_cast<float>(*address);
    }
  }

  __device__ Floats<kChannels> filtered(const Window<kChannels>& window,
                                        const Floats<kChannels>& token) const {
    Floats<kChannels> sum = bias_;
    // Newest first, so that the taps that may be missing add in place.
#pragma unroll
    for (int tap = kMaxTaps - 1; tap >= 0; --tap) sum = add_tap(sum, tap, window.under(tap, token));
    return sum;
  }

  Floats<kChannels> taps_[kMaxTaps];
  Floats<kChannels> bias_;
  int width_;
  bool silu_;
};

}  // namespace merganser::delta::convolution::sm80
