#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/host_device.h"
#include "merganser/gemm.h"

namespace merganser::matmul {

// The two columns that one column of a gated result comes from.
struct GatedColumns {
  std::int64_t gate;
  std::int64_t up;
};

// `columns` counts those of the result.
MERGANSER_HOST_DEVICE constexpr GatedColumns gated_columns(GateLayout layout, std::int64_t column,
                                                           std::int64_t columns) {
  if (layout == GateLayout::interleaved) return {2 * column, 2 * column + 1};
  return {column, columns + column};
}

inline constexpr float kNoGateLimit = std::numeric_limits<float>::infinity();

// What a gate_limit does to a gate and its up. A NaN passes.
class GateClamp {
 public:
  GateClamp() = default;
  // `stored` is the dtype in which a forward pass keeps the pre-activation.
  explicit GateClamp(float limit, DType stored = DType::float32)
      : limit_(limit), below_(limit), above_(limit) {
    if (limit == kNoGateLimit || stored == DType::float32) return;
    const int exponent = std::ilogb(limit);
    const float spacing =
        std::ldexp(1.0F, stored == DType::bfloat16 ? std::max(exponent, -126) - 7
                                                   : std::max(exponent, -14) - 10);
    below_ = std::floor(limit / spacing) * spacing;
    above_ = below_ + spacing;
  }

  MERGANSER_HOST_DEVICE explicit operator bool() const { return limit_ != kNoGateLimit; }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool clamps_gate(float x) const { return x > limit_; }
  [[nodiscard]] MERGANSER_HOST_DEVICE bool clamps_up(float x) const { return fabsf(x) > limit_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE float gate(float x) const {
    return clamps_gate(x) ? limit_ : x;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE float up(float x) const {
    return clamps_up(x) ? copysignf(limit_, x) : x;
  }

  MERGANSER_HOST_DEVICE void apply(float& g, float& u) const {
    g = gate(g);
    u = up(u);
  }

  // The backward pass tells from the stored pre-activation what was clamped, and 7.01 rounds to 7
  // in bfloat16. So the values next to the limit are rounded away from it first.
  MERGANSER_HOST_DEVICE void round_away(float& g, float& u) const {
    g = rounded_away(g);
    u = copysignf(rounded_away(fabsf(u)), u);
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE float rounded_away(float x) const {
    const float neighbour = x > limit_ ? above_ : below_;
    return x > below_ && x < above_ ? neighbour : x;
  }

  float limit_ = kNoGateLimit;
  // The stored dtype's last value that is not clamped, and its first that is.
  float below_ = kNoGateLimit;
  float above_ = kNoGateLimit;
};

}  // namespace merganser::matmul
