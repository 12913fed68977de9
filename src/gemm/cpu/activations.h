#pragma once

#include <cmath>
#include <numbers>

#include "merganser/gemm.h"

// Each activation with its derivative, as the CPU tier states it. A gated one is gate(g) up(u).
namespace merganser::cpu {

struct Point {
  float value;
  float slope;
  bool dead =
      false;  // as in PyTorch, not even an infinite gradient gets through a ReLU that is off

  [[nodiscard]] float pass(float gradient) const { return dead ? 0 : gradient * slope; }
};

inline Point operator*(Point a, Point b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}

// Of an inner function, given with its own slope.
inline Point sigmoid_of(Point u) {
  const float small = std::exp(-std::abs(u.value));
  const float upper = 1 / (1 + small);
  return {u.value < 0 ? small * upper : upper, small * upper * upper * u.slope};
}

// limit tanh(x / limit)
inline Point capped(float x, float limit) {
  return {limit * std::tanh(x / limit), sigmoid_of({2 * x / limit, 4}).slope};
}

inline Point gate_function(Activation activation, float x) {
  constexpr float kPeakDensity = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  const Point line{x, 1};
  const Point positive{x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};  // a NaN stays one
  switch (activation) {
    case Activation::identity: break;
    case Activation::relu: return {positive.value, positive.slope, x <= 0};
    case Activation::relu_sq: return {positive.value * positive.value, 2 * positive.value, x <= 0};
    case Activation::gelu:
      return line * Point{std::erfc(-x / std::numbers::sqrt2_v<float>) / 2,
                          kPeakDensity * std::exp(-x * x / 2)};
    case Activation::gelu_tanh: {
      // (1 + tanh(u)) / 2 is sigmoid(2 u).
      constexpr float kLinear = 4 * kPeakDensity;
      constexpr float kCubic = 0.044715F * kLinear;
      return line * sigmoid_of({x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x});
    }
    case Activation::quick_gelu:
    case Activation::swiglu_oai: return line * sigmoid_of({1.702F * x, 1.702F});
    case Activation::silu: return line * sigmoid_of(line);
    case Activation::sigmoid: return sigmoid_of(line);
    case Activation::tanh: return capped(x, 1);
    case Activation::situ: return capped(x, 4) * sigmoid_of(line);
  }
  return line;
}

inline Point up_function(Activation activation, float u) {
  if (activation == Activation::situ) return capped(u, 25);
  return {activation == Activation::swiglu_oai ? u + 1 : u, 1};
}

}  // namespace merganser::cpu
