#pragma once

#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>

#include "core/dtype.h"
#include "core/view.h"

// Element access for the CPU tier, which computes in float32 whatever is stored.
namespace merganser::cpu {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even.
inline std::uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <std::floating_point T>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// It has no infinity, and a NaN of either sign.
inline float from_e4m3(std::uint8_t bits) {
  const std::uint32_t rest = bits & 0x7f;
  if (rest == 0x7f) return NAN;
  const float magnitude = rest < 8 ? static_cast<float>(rest) * 0x1p-9F
                                   : std::bit_cast<float>((rest << 20) + ((127 - 7) << 23));
  return bits == rest ? magnitude : -magnitude;
}

template <int kRank, typename... Index>
float load(const View<kRank>& view, Index... index) {
  switch (view.dtype) {
    case DType::bfloat16: return from_bfloat16(*view.template at<std::uint16_t>(index...));
    case DType::float16: return *view.template at<Half>(index...);
    case DType::float8_e4m3fn: return from_e4m3(*view.template at<std::uint8_t>(index...));
    case DType::float32: return *view.template at<float>(index...);
    default: unhandled(view.dtype);
  }
}

template <int kRank, typename... Index>
void store(float value, const View<kRank>& view, Index... index) {
  switch (view.dtype) {
    case DType::bfloat16: *view.template at<std::uint16_t>(index...) = to_bfloat16(value); break;
    case DType::float16: *view.template at<Half>(index...) = static_cast<Half>(value); break;
    case DType::float32: *view.template at<float>(index...) = value; break;
    default: unhandled(view.dtype);
  }
}

// What storing it in a floating dtype would leave.
inline float rounded(float value, DType dtype) {
  if (dtype == DType::bfloat16) return from_bfloat16(to_bfloat16(value));
  return dtype == DType::float16 ? static_cast<float>(static_cast<Half>(value)) : value;
}

}  // namespace merganser::cpu
