#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "gemm/formats/packed_weight.h"
#include "gemm/scaled/quantizer.h"
#ifdef __CUDA_ARCH__
#include "device/convert.cuh"
#else
#include "core/scalar.h"
#endif

// What codes and scales mean, one at a time. The CPU and the GPU share it, and so give the same
// bits.
namespace merganser::matmul::quantized {

inline constexpr float kLargestE2m1 = 6;
inline constexpr float kLargestE4m3 = 448;
inline constexpr std::uint8_t kNanE8m0 = 0xff;

// A place in a stack of matrices.
struct Index {
  std::int64_t matrix;
  int row;
  int column;

  [[nodiscard]] MERGANSER_HOST_DEVICE std::uint8_t* in(const Matrix& stack) const {
    return static_cast<std::uint8_t*>(stack.data) +
           stack.offset(0, matrix, row, column) * size_of(stack.dtype);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE Index at_column(int other) const {
    return {matrix, row, other};
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE Index transposed() const { return {matrix, column, row}; }
};

MERGANSER_HOST_DEVICE inline float load_real(const Matrix& stack, Index i) {
#ifdef __CUDA_ARCH__
  return device::load_float(stack, 0, i.matrix, i.row, i.column);
#else
  return cpu::load(stack, 0, i.matrix, i.row, i.column);
#endif
}

MERGANSER_HOST_DEVICE inline void store_real(float value, const Matrix& stack, Index i) {
#ifdef __CUDA_ARCH__
  device::store_float(value, stack, 0, i.matrix, i.row, i.column);
#else
  cpu::store(value, stack, 0, i.matrix, i.row, i.column);
#endif
}

// A sign, an exponent and a mantissa, with subnormals and no infinity.
template <int kExponentBits, int kMantissaBits>
MERGANSER_HOST_DEVICE float minifloat_value(std::uint32_t bits) {
  constexpr std::uint32_t kSign = 1 << (kExponentBits + kMantissaBits);
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  const std::uint32_t rest = bits % kSign;
  const float magnitude =
      rest >> kMantissaBits == 0
          ? static_cast<float>(rest) / (1 << (kBias - 1 + kMantissaBits))
          : std::bit_cast<float>((rest << (23 - kMantissaBits)) + ((127 - kBias) << 23));
  return bits == rest ? magnitude : -magnitude;
}

MERGANSER_HOST_DEVICE inline float e4m3_value(std::uint8_t bits) {
  return (bits & 0x7f) == 0x7f ? NAN : minifloat_value<4, 3>(bits);
}

MERGANSER_HOST_DEVICE inline float e8m0_value(std::uint8_t bits) {
  if (bits == kNanE8m0) return NAN;
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{bits} << 23);
}

MERGANSER_HOST_DEVICE inline float value_of(WeightFormat format, std::uint8_t code) {
  if (format == WeightFormat::int4) return code;
  if (format == WeightFormat::int8) return static_cast<std::int8_t>(code);
  return format == WeightFormat::fp8 ? e4m3_value(code) : minifloat_value<2, 1>(code);
}

// Ties go to even, and what is out of range saturates. int4 has its default zero point.
MERGANSER_HOST_DEVICE inline std::uint8_t nearest_code(WeightFormat format, float value) {
  const auto nearest = [](float x, float least, float most) {
    return static_cast<int>(rintf(fminf(fmaxf(x, least), most)));
  };
  if (format == WeightFormat::int4) return nearest(value, -8, 7) + kDefaultZero;
  if (format == WeightFormat::int8) return nearest(value, -127, 127);
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 31 << (bits_of(format) - 1);
  const float size = fabsf(value);
  if (format == WeightFormat::fp8) return sign | fp8::round_to_e4m3(fminf(size, kLargestE4m3));
  // The steps of e2m1 double at 2 and at 4.
  if (size < 2) return sign | nearest(2 * size, 0, 4);
  return sign | (size < 4 ? nearest(size, 2, 4) + 2 : nearest(size / 2, 2, 3) + 4);
}

// Of any dtype that a format has. If they are absent it is 1.
MERGANSER_HOST_DEVICE inline float load_scale(const Matrix& scales, Index i) {
  if (!scales) return 1;
  if (scales.dtype == DType::uint8) return e8m0_value(*i.in(scales));
  return scales.dtype == DType::float8_e4m3fn ? e4m3_value(*i.in(scales)) : load_real(scales, i);
}

// The elements of a packed weight that share a scale with one of them.
class ScaleGroup {
 public:
  MERGANSER_HOST_DEVICE ScaleGroup(const PackedWeight& weight, Index element) : weight_(weight) {
    const Index entry = element.at_column(element.column / weight.group_size).transposed();
    scale_ = load_scale(weight.scales, entry);
    if (weight.format == WeightFormat::int4)
      zero_ = weight.zeros ? *entry.in(weight.zeros) : kDefaultZero;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE float scale() const { return scale_; }

  // Without the tensor's own scale.
  MERGANSER_HOST_DEVICE float operator[](Index element) const {
    const CodePlace place(weight_.format, element.column);
    const std::uint8_t* half = element.at_column(2 * place.half()).in(weight_.codes);
    return (value_of(weight_.format, place.extract(half[0] | half[1] << 8)) - zero_) * scale_;
  }

 private:
  const PackedWeight& weight_;
  float scale_;
  float zero_ = 0;
};

}  // namespace merganser::matmul::quantized
