#pragma once

#include <cmath>
#include <numbers>

#include "gemm/common/gating.h"
#include "merganser/gemm.h"

// Each activation with its derivative, as the CPU tier states it. A gated one is gate(g) up(u).
namespace merganser::cpu {

struct Dual {
  float value;
  float slope;
  // As in PyTorch, not even an infinite gradient gets through a clamp, or a ReLU that is off.
  bool dead = false;

  [[nodiscard]] float pass(float gradient) const { return dead ? 0 : gradient * slope; }
};

inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}

// Of an inner function, given with its own slope.
inline Dual sigmoid_of(Dual u) {
  const float small = std::exp(-std::abs(u.value));
  const float upper = 1 / (1 + small);
  return {u.value < 0 ? small * upper : upper, small * upper * upper * u.slope};
}

// limit tanh(x / limit)
inline Dual capped(float x, float limit) {
  return {limit * std::tanh(x / limit), sigmoid_of({2 * x / limit, 4}).slope};
}

// x step(x), for a step that rises from 0 to 1. Far out it is flat in float32, and the product rule
// would multiply an infinity by zero.
inline Dual times_step(float x, Dual step) {
  constexpr float kFlat = 128;
  if (x > kFlat) return {x, 1};
  if (x < -kFlat) return {-0.0F, 0};
  return Dual{x, 1} * step;
}

inline Dual gate_function(Activation activation, float x) {
  constexpr float kPeakDensity = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  const Dual line{x, 1};
  const float positive = x < 0 ? 0 : x;  // a NaN stays one
  switch (activation) {
    case Activation::identity: break;
    case Activation::relu: return {positive, 1, x <= 0};
    case Activation::relu_sq: return {positive * positive, 2 * positive, x <= 0};
    case Activation::gelu:
      return times_step(x, {std::erfc(-x / std::numbers::sqrt2_v<float>) / 2,
                            kPeakDensity * std::exp(-x * x / 2)});
    case Activation::gelu_tanh: {
      // (1 + tanh(u)) / 2 is sigmoid(2 u).
      constexpr float kLinear = 4 * kPeakDensity;
      constexpr float kCubic = 0.044715F * kLinear;
      return times_step(x,
                        sigmoid_of({x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x}));
    }
    case Activation::quick_gelu:
    case Activation::swiglu_oai: return times_step(x, sigmoid_of({1.702F * x, 1.702F}));
    case Activation::silu: return times_step(x, sigmoid_of(line));
    case Activation::sigmoid: return sigmoid_of(line);
    case Activation::tanh: return capped(x, 1);
    case Activation::situ: return capped(x, 4) * sigmoid_of(line);
  }
  return line;
}

inline Dual up_function(Activation activation, float u) {
  if (activation == Activation::situ) return capped(u, 25);
  return {activation == Activation::swiglu_oai ? u + 1 : u, 1};
}

// A gate and its up, each through the clamp and its function.
struct GatedDual {
  Dual gate;
  Dual up;

  [[nodiscard]] float value() const { return gate.value * up.value; }
  [[nodiscard]] float to_gate(float gradient) const { return gate.pass(gradient * up.value); }
  [[nodiscard]] float to_up(float gradient) const { return up.pass(gradient * gate.value); }
};

inline GatedDual gated_function(Activation activation, const matmul::GateClamp& clamp, float gate,
                                float up) {
  GatedDual dual{gate_function(activation, clamp.gate(gate)),
                 up_function(activation, clamp.up(up))};
  dual.gate.dead |= clamp.clamps_gate(gate);
  dual.up.dead |= clamp.clamps_up(up);
  return dual;
}

}  // namespace merganser::cpu
