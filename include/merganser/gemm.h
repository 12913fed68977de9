#pragma once

#include <cstdint>

namespace merganser {

/// The last two need a gate g and an up u: swiglu_oai is g sigmoid(1.702 g) (u + 1), and situ is
/// 4 tanh(g / 4) sigmoid(g) 25 tanh(u / 25).
enum class Activation : std::uint8_t {
  identity,
  relu,
  relu_sq,
  gelu,
  gelu_tanh,
  quick_gelu,
  silu,
  sigmoid,
  tanh,
  swiglu_oai,
  situ,
};

/// How 2N columns hold N gates and N ups: all gates and then all ups, or gate, up, gate, up.
enum class GateLayout : std::uint8_t { concat, interleaved };

}  // namespace merganser
