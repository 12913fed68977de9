#pragma once

#include "device/activations.cuh"
#include "device/math.cuh"
#include "gemm/common/gating.h"
#include "merganser/gemm.h"

// Each activation with its derivative. A gated one is gate(g) up(u). The compiler drops whichever
// of the two results is not used.
namespace merganser::matmul {

struct Dual {
  float value;
  float slope;
  // As in PyTorch, not even an infinite gradient gets through a clamp, or a ReLU that is off.
  bool dead = false;

  [[nodiscard]] __device__ float pass(float gradient) const { return dead ? 0 : gradient * slope; }
};

namespace activations {

using namespace device;

// From here on, the smooth steps are exactly 0 or 1 in float32. Inputs are cut off at it wherever
// an infinity would be multiplied by such a zero.
inline constexpr float kFlat = 128;

// x sigmoid(2 u(x)), where `u` gives a Dual.
template <typename Inner>
__device__ Dual times_sigmoid(float x, Inner u) {
  x = max_keeping_nan(x, -kFlat);
  const float half = 0.5F * x;
  const float t = coarse_tanh(u(x).value);
  const float finite = fminf(x, kFlat);
  return {half * t + half, finite * (0.5F * u(finite).slope) * (1 - t * t) + (0.5F * t + 0.5F)};
}

// x sigmoid(rate x)
__device__ inline Dual swish(float x, float rate) {
  return times_sigmoid(x, [=](float y) { return Dual{rate / 2 * y, rate / 2}; });
}

__device__ inline Dual gelu(float x) {
  // A minimax fit of log2 of the normal distribution's tail, which puts that within 1.2e-5.
  const float distance = min_keeping_nan(fabsf(x), kFlat);
  float exponent = -3.2080317e-4F;
  exponent = exponent * distance + 5.9809177e-3F;
  exponent = exponent * distance - 4.9364161e-2F;
  exponent = exponent * distance - 0.46179643F;
  exponent = exponent * distance - 1.1505339F;
  const float tail = fast_exp2(exponent * distance - 1);
  constexpr float kPeakDensity = 0.39894228F;
  const float left_slope = tail - distance * kPeakDensity * fast_exp2(-0.5F * kLog2E * x * x);
  return {fmaxf(x, 0) - distance * tail, x < 0 ? left_slope : 1 - left_slope};
}

__device__ inline Dual gelu_tanh(float x) {
  return times_sigmoid(x, [](float y) {
    constexpr float kLinear = 0.79788456F;
    constexpr float kCubic = kLinear * 0.044715F;
    const float square = y * y;
    return Dual{y * (kLinear + kCubic * square), kLinear + 3 * kCubic * square};
  });
}

// limit tanh(x / limit). As 1 - tanh^2, the slope would lose its digits.
__device__ inline Dual capped(float x, float limit) {
  const float ratio = x * (1 / limit);
  return {limit * coarse_tanh(ratio), 4 * sigmoid_slope_base2(2 * kLog2E * ratio)};
}

// Its tail may feed a logarithm, so this one keeps its digits there.
__device__ inline Dual sigmoid(float x) {
  return {sigmoid_base2(kLog2E * x), sigmoid_slope_base2(kLog2E * x)};
}

}  // namespace activations

template <Activation kActivation>
struct Function {
  __device__ static Dual gate(float x) {
    using namespace activations;
    const float positive = max_keeping_nan(x, 0);
    switch (kActivation) {
      case Activation::identity: return {x, 1};
      case Activation::relu: return {positive, 1, x <= 0};
      case Activation::relu_sq: return {positive * positive, 2 * positive, x <= 0};
      case Activation::gelu: return gelu(x);
      case Activation::gelu_tanh: return gelu_tanh(x);
      case Activation::quick_gelu:
      case Activation::swiglu_oai: return swish(x, 1.702F);
      case Activation::silu: return swish(x, 1);
      case Activation::sigmoid: return sigmoid(x);
      case Activation::tanh: return capped(x, 1);
      default: {
        const Dual first = capped(x, 4);
        const Dual second = sigmoid(x);
        return {first.value * second.value,
                first.slope * second.value + first.value * second.slope};
      }
    }
  }

  __device__ static Dual up(float u) {
    if constexpr (kActivation == Activation::situ) return activations::capped(u, 25);
    return {kActivation == Activation::swiglu_oai ? u + 1 : u, 1};
  }
};

// Calls visit(Function<activation>{}). Without kGated, the two that need a gate are left out.
template <bool kGated, typename Visit>
__device__ __forceinline__ void with_function(Activation activation, Visit&& visit) {
  using enum Activation;
  if constexpr (kGated) {
    if (activation == swiglu_oai) return visit(Function<swiglu_oai>{});
    if (activation == situ) return visit(Function<situ>{});
  }
  switch (activation) {
    case relu: return visit(Function<relu>{});
    case relu_sq: return visit(Function<relu_sq>{});
    case gelu: return visit(Function<gelu>{});
    case gelu_tanh: return visit(Function<gelu_tanh>{});
    case quick_gelu: return visit(Function<quick_gelu>{});
    case silu: return visit(Function<silu>{});
    case sigmoid: return visit(Function<sigmoid>{});
    case tanh: return visit(Function<tanh>{});
    default: return visit(Function<identity>{});
  }
}

// A function behind a gate_limit.
template <typename Inner>
struct Clamped {
  const GateClamp& clamp;

  __device__ Dual gate(float x) const {
    Dual dual = Inner::gate(clamp.gate(x));
    dual.dead |= clamp.clamps_gate(x);
    return dual;
  }

  __device__ Dual up(float u) const {
    Dual dual = Inner::up(clamp.up(u));
    dual.dead |= clamp.clamps_up(u);
    return dual;
  }
};

// with_function for a gate's backward pass. The clamp has code of its own, so that a call with no
// limit pays no instructions or registers for it.
template <typename Visit>
__device__ __forceinline__ void with_gated_function(Activation activation, const GateClamp& clamp,
                                                    Visit&& visit) {
  if (!clamp) [[likely]]
    return with_function<true>(activation, visit);
  with_function<true>(activation, [&]<typename Inner>(Inner) { visit(Clamped<Inner>{clamp}); });
}

}  // namespace merganser::matmul
