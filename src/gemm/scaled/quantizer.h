#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

// The arithmetic of quantising. The CPU and the GPU share it, and so give the same bits.
namespace merganser::fp8 {

// The bits of |x|. Their order as integers is that of the magnitudes, with NaN on top.
MERGANSER_HOST_DEVICE inline std::uint32_t magnitude_bits(float x) {
  return std::bit_cast<std::uint32_t>(x) & 0x7fffffff;
}

// The float8_e4m3fn nearest to a number from 0 to 464, in the low byte. Ties go to even.
MERGANSER_HOST_DEVICE inline std::uint32_t round_to_e4m3(float magnitude) {
  constexpr std::uint32_t kExponentMask = 0xff << 23;
  constexpr std::uint32_t kLeastNormal = (127 - 6) << 23;
  const std::uint32_t own = std::bit_cast<std::uint32_t>(magnitude) & kExponentMask;
  const std::uint32_t exponent = own > kLeastNormal ? own : kLeastNormal;
  // A number 2^20 times as large has float8's spacing, so adding it rounds, and its low bits then
  // count the steps.
  const float steps = magnitude + std::bit_cast<float>(exponent + (20 << 23));
  return std::bit_cast<std::uint32_t>(steps) + ((exponent - kLeastNormal) >> 20);
}

// For the elements that share a scale.
class Quantizer {
 public:
  // From their largest magnitude_bits.
  MERGANSER_HOST_DEVICE explicit Quantizer(std::uint32_t amax)
      : finite_(amax < kInfinityBits),
        scale_(fmaxf(std::bit_cast<float>(amax) / kLargestValue, kLeastScale)),
        reciprocal_(1 / scale_) {}

  // With a scale that is given. Elements must then be `saturated` first.
  MERGANSER_HOST_DEVICE Quantizer(std::uint32_t amax, float scale)
      : finite_(amax < kInfinityBits && scale >= kLeastScale && scale <= kLargestScale),
        scale_(scale),
        reciprocal_(1 / scale_) {}

  [[nodiscard]] MERGANSER_HOST_DEVICE float saturated(float x) const {
    return fmaxf(fminf(x, kLargestValue * scale_), -kLargestValue * scale_);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE float scale() const { return finite_ ? scale_ : NAN; }

  [[nodiscard]] std::uint8_t value(float x) const {
    return finite_ ? (std::signbit(x) ? kSign : 0) | rounded(x) : kNan;
  }

#ifdef __CUDACC__
  // That of another lane, among so many neighbours.
  [[nodiscard]] __device__ Quantizer from_lane(int lane, int lanes) const {
    Quantizer other = *this;
    other.scale_ = __shfl_sync(~0U, scale(), lane, lanes);
    other.reciprocal_ = __shfl_sync(~0U, reciprocal_, lane, lanes);
    other.finite_ = !isnan(other.scale_);
    return other;
  }

  // Four of those, the first in the low byte.
  [[nodiscard]] __device__ std::uint32_t values(float a, float b, float c, float d) const {
    constexpr std::uint32_t kEachByte = 0x01010101;
#if __CUDA_ARCH__ >= 890
    const auto pair = [&](float low, float high) -> std::uint32_t {
      return __nv_cvt_float2_to_fp8x2({quotient(low), quotient(high)}, __NV_SATFINITE, __NV_E4M3);
    };
    const std::uint32_t codes = __byte_perm(pair(a, b), pair(c, d), 0x5410);
#else
    const auto bytes = [&](auto bits_of, unsigned selector) {
      return __byte_perm(__byte_perm(bits_of(a), bits_of(b), selector),
                         __byte_perm(bits_of(c), bits_of(d), selector), 0x5410);
    };
    const std::uint32_t highest = bytes([](float x) { return __float_as_uint(x); }, 0x73);
    const std::uint32_t lowest = bytes([&](float x) { return rounded(x); }, 0x40);
    const std::uint32_t codes = (highest & kSign * kEachByte) | lowest;
#endif
    return finite_ ? codes : kNan * kEachByte;
  }
#endif

 private:
  static constexpr float kLargestValue = 448;
  static constexpr float kLeastScale = 0x1p-126F;  // so that zeros can be divided by it
  static constexpr float kLargestScale = 0x1p119F;
  static constexpr std::uint32_t kInfinityBits = 0xff << 23;
  static constexpr std::uint32_t kSign = 0x80;
  static constexpr std::uint32_t kNan = 0x7f;

  // 16-bit inputs often land on ties, so the product with the reciprocal is corrected to the true
  // quotient. That is at most a rounding above 448, and so needs no clamp.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::uint32_t rounded(float x) const {
    const float estimate = fabsf(x) * reciprocal_;
    return round_to_e4m3(fmaf(fmaf(-estimate, scale_, fabsf(x)), reciprocal_, estimate));
  }

  // The same with its sign, which a zero keeps too.
  [[nodiscard]] MERGANSER_HOST_DEVICE float quotient(float x) const {
    const float estimate = x * reciprocal_;
    return fmaf(-fmaf(estimate, scale_, -x), reciprocal_, estimate);
  }

  bool finite_;
  float scale_;
  float reciprocal_;
};

}  // namespace merganser::fp8
