#pragma once

#include <cuda_fp8.h>

#include <bit>
#include <cstdint>
#include <type_traits>

#include "device/convert.cuh"
#include "gemm/formats/packed_weight.h"

// The weight formats, as every GPU tier decodes them: two codes at a time, into a register of two
// T. A format has:
//
//   kFormat, kBits                 its name, and the bits of a code
//   kGroupSize, kScaleType         if it fixes them
//   decode<T>(word, pair, zeros)   a pair of a packed word, exactly, times 2^-kShift<T>
//
// The scale makes up for kShift. It is then about as large as its group's largest weight, and so
// keeps its digits in float16 wherever they do. What is too much for the scale is left to the sum:
// see kSumFactor.
namespace merganser::matmul::quantized {

using device::bf16;
using device::fp16;

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, fp16>;
template <typename T>
using Two = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

template <typename T>
__device__ Two<T> two_of(std::uint32_t bits) {
  return reinterpret_cast<const Two<T>&>(bits);
}
template <typename Pair>
__device__ std::uint32_t bits_in(Pair pair) {
  return reinterpret_cast<const std::uint32_t&>(pair);
}

// One half of a pair, in both. It folds into the instruction that uses it.
template <typename Pair>
__device__ Pair both(Pair pair, int half) {
  return half == 0 ? Pair{pair.x, pair.x} : Pair{pair.y, pair.y};
}

inline constexpr std::uint32_t kBothHalves = 0x00010001;

// 2^kExponent in both halves.
template <typename T, int kExponent>
__device__ Two<T> two_powers() {
  return two_of<T>((kIsHalf<T> ? (15 + kExponent) << 10 : (127 + kExponent) << 7) * kBothHalves);
}

// (bits & mask) ^ flip. With two constants, the compiler would take two instructions.
__device__ inline std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t mask,
                                              std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;"
      : "+r"(bits)
      : "r"(mask * kBothHalves), "r"(flip * kBothHalves));
  return bits;
}

// The two e4m3 numbers of the low half.
template <typename T>
__device__ Two<T> from_e4m3(std::uint32_t bytes) {
  const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(static_cast<std::uint16_t>(bytes), __NV_E4M3);
  if constexpr (kIsHalf<T>) {
    return halves;
  } else {
    const float2 wide = __half22float2(halves);
    return two_of<T>(__byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632));
  }
}

// A code goes into the mantissa of 128, where the zero point is too.
struct Int4 {
  static constexpr auto kFormat = WeightFormat::int4;
  static constexpr int kBits = 4;
  template <typename T>
  static constexpr int kShift = kIsHalf<T> ? 3 : 0;
  template <typename T>
  static constexpr std::uint32_t k128 = kIsHalf<T> ? 0x5800 : 0x4300;

  // From one half of four bytes.
  template <typename T>
  __device__ static Two<T> zeros(std::uint32_t bytes, int half) {
    return two_of<T>(__byte_perm(bytes, k128<T>, half == 0 ? 0x5150 : 0x5352));
  }

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> zeros) {
    return __hsub2_rn(two_of<T>(mask_and_flip(word >> 4 * pair, 0xf, k128<T>)), zeros);
  }
};

// A code's sign goes to T's, and its other bits to the low end of the exponent and the high end of
// the mantissa. That is its value but for the exponent's bias.
struct E2m1 {
  static constexpr int kBits = 4;
  template <typename T>
  static constexpr int kBias = kIsHalf<T> ? 14 : 126;

  template <typename T>
  __device__ static Two<T> biased(std::uint32_t word, int pair) {
    const std::uint32_t bits = align_e2m1(word, pair);
    if constexpr (kIsHalf<T>)
      return two_of<T>((bits & 0x8000 * kBothHalves) | (bits << 3 & 0x0e00 * kBothHalves));
    return two_of<T>(bits & 0x81c0 * kBothHalves);
  }
};

// Its scales take all of T's range, so the bias needs a multiplication of its own.
struct Mxfp4 : E2m1 {
  static constexpr auto kFormat = WeightFormat::mxfp4;
  static constexpr int kGroupSize = 32;
  static constexpr DType kScaleType = DType::uint8;
  template <typename T>
  static constexpr int kShift = 0;

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> /*zeros*/) {
    return __hmul2_rn(biased<T>(word, pair), two_powers<T, kBias<T>>());
  }
};

// Mxfp4 where every scale is below 2, as nearly all are. In bfloat16 they then have room for the
// bias.
struct SmallMxfp4 : Mxfp4 {
  template <typename T>
  static constexpr int kShift = kBias<T>;
  static constexpr std::uint32_t kLargeScales = 0x80808080;  // as a mask of four

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> /*zeros*/) {
    return biased<T>(word, pair);
  }
};

template <typename Format, typename T>
inline constexpr bool kMayBeSmall = std::is_same_v<Format, Mxfp4> && !kIsHalf<T>;

struct Nvfp4 : E2m1 {
  static constexpr auto kFormat = WeightFormat::nvfp4;
  static constexpr int kGroupSize = 16;
  static constexpr DType kScaleType = DType::float8_e4m3fn;
  static constexpr int kSumShift = 8;  // since a scale may be 448
  template <typename T>
  static constexpr int kShift = kBias<T> - kSumShift;

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> /*zeros*/) {
    return biased<T>(word, pair);
  }
};

struct Int8 {
  static constexpr auto kFormat = WeightFormat::int8;
  static constexpr int kBits = 8;
  template <typename T>
  static constexpr int kShift = kIsHalf<T> ? 7 : 0;

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> /*zeros*/) {
    const std::uint32_t codes = __byte_perm(word, 0, pair == 0 ? 0x4140 : 0x4342);
    if constexpr (kIsHalf<T>) {
      // 8 + (code + 128) / 128, less 9.
      return __hsub2_rn(two_of<T>(codes ^ 0x4880 * kBothHalves), two_of<T>(0x4880 * kBothHalves));
    } else {
      // The mantissa of 128 has room for seven bits. The eighth makes 256 of another 128.
      return __hsub2_rn(two_of<T>(mask_and_flip(codes, 0x7f, 0x4300)),
                        two_of<T>(mask_and_flip(codes, 0x80, 0x4300)));
    }
  }
};

struct Fp8 {
  static constexpr auto kFormat = WeightFormat::fp8;
  static constexpr int kBits = 8;
  template <typename T>
  static constexpr int kShift = kIsHalf<T> ? 8 : 0;

  template <typename T>
  __device__ static Two<T> decode(std::uint32_t word, int pair, Two<T> /*zeros*/) {
    const Two<T> values = from_e4m3<T>(word >> 16 * pair);
    if constexpr (kIsHalf<T>) return __hmul2_rn(values, two_powers<T, -kShift<T>>());
    return values;
  }
};

template <typename Format>
inline constexpr bool kHasZeros = std::is_same_v<Format, Int4>;

// What the products of decoded codes and their scales still lack.
template <typename Format>
inline constexpr float kSumFactor = std::is_same_v<Format, Nvfp4> ? 1 << Nvfp4::kSumShift : 1;

// Two scales that are stored as kType, from the low end of `low`; float32's second is `high`.
template <typename Format, typename T, DType kType>
__device__ Two<T> two_scales(std::uint32_t low, std::uint32_t high = 0) {
  constexpr int kShift = Format::template kShift<T>;
  const auto rounded = [](float2 scales) {
    constexpr float kFactor = std::bit_cast<float>((127 + kShift) << 23);
    return two_of<T>(device::pack<T>(scales.x * kFactor, scales.y * kFactor));
  };
  if constexpr (kType == DType::float8_e4m3fn) {
    return __hmul2_rn(from_e4m3<T>(low), two_powers<T, kShift>());
  } else if constexpr (std::is_same_v<Format, SmallMxfp4>) {
    return two_of<T>((__byte_perm(low, 0, 0x4140) + kShift * kBothHalves) << 7);
  } else if constexpr (kType == DType::uint8) {
    // The exponent of a bfloat16, but that 0 is a subnormal, and 255 no infinity: inf * 0 is NaN.
    const Two<bf16> powers =
        __hmax2(two_of<bf16>(__byte_perm(low, 0, 0x4140) << 7), two_of<bf16>(0x40 * kBothHalves));
    const std::uint32_t bits = bits_in(__hfma2(powers, two_of<bf16>(0), powers));
    return kIsHalf<T> ? rounded(device::unpack<bf16>(bits)) : two_of<T>(bits);
  } else if constexpr (kType == DType::float32) {
    return rounded({__uint_as_float(low), __uint_as_float(high)});
  } else if constexpr (kType == DType::float16) {
    return rounded(device::unpack<fp16>(low));
  } else {
    return kIsHalf<T> ? rounded(device::unpack<bf16>(low)) : two_of<T>(low);
  }
}

// Calls visit(std::integral_constant<DType, ...>{}) with the scales' dtype.
template <typename Format, typename Visit>
__device__ __forceinline__ void with_scale_type(DType dtype, Visit&& visit) {
  if constexpr (requires { Format::kScaleType; }) {
    visit(std::integral_constant<DType, Format::kScaleType>{});
  } else if (dtype == DType::float16) {
    visit(std::integral_constant<DType, DType::float16>{});
  } else if (dtype == DType::bfloat16) {
    visit(std::integral_constant<DType, DType::bfloat16>{});
  } else if (dtype == DType::float32 || kHasZeros<Format>) {
    visit(std::integral_constant<DType, DType::float32>{});
  } else {
    visit(std::integral_constant<DType, DType::uint8>{});
  }
}

// Calls visit(Format{}, T{}). A kernel may choose, so that all formats share its epilogue.
#pragma nv_exec_check_disable
template <typename Visit>
__host__ __device__ __forceinline__ void with_format(WeightFormat format, DType dtype,
                                                     Visit&& visit) {
  const auto with_dtype = [&](auto of) {
    dtype == DType::bfloat16 ? visit(of, bf16{}) : visit(of, fp16{});
  };
  switch (format) {
    case WeightFormat::int4: return with_dtype(Int4{});
    case WeightFormat::mxfp4: return with_dtype(Mxfp4{});
    case WeightFormat::nvfp4: return with_dtype(Nvfp4{});
    case WeightFormat::int8: return with_dtype(Int8{});
    case WeightFormat::fp8: return with_dtype(Fp8{});
  }
}

}  // namespace merganser::matmul::quantized
