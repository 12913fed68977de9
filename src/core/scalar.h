#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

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

template <int kRank, typename... Index>
float load(const View<kRank>& view, Index... index) {
  switch (view.dtype) {
    case DType::bfloat16: return from_bfloat16(*view.template at<std::uint16_t>(index...));
    case DType::float16: return *view.template at<Half>(index...);
    default: return *view.template at<float>(index...);
  }
}

template <int kRank, typename... Index>
void store(float value, const View<kRank>& view, Index... index) {
  switch (view.dtype) {
    case DType::bfloat16: *view.template at<std::uint16_t>(index...) = to_bfloat16(value); break;
    case DType::float16: *view.template at<Half>(index...) = static_cast<Half>(value); break;
    default: *view.template at<float>(index...) = value;
  }
}

}  // namespace merganser::cpu
