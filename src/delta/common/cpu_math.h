#pragma once

#include <algorithm>
#include <cmath>

#include "core/scalar.h"

// The scalar functions of the CPU tier.
namespace merganser::delta {

using cpu::sigmoid;

inline float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

// Multiplies by exp(log_decay). Near 1, float32 would round that factor the same way at every
// token, and the error would add up.
class Decay {
 public:
  explicit Decay(float log_decay)
      : keep_(log_decay > -0.5F ? 1 : 0),
        change_(keep_ == 1 ? std::expm1(log_decay) : std::exp(log_decay)) {}

  float operator()(float x) const { return keep_ * x + change_ * x; }

 private:
  float keep_;
  float change_;
};

}  // namespace merganser::delta
