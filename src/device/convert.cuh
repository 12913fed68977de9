#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/view.h"

namespace merganser::device {

using bf16 = __nv_bfloat16;
using fp16 = __half;

// Two 16-bit floats in a register, the first in the low half.
template <typename T>
__device__ std::uint32_t pack(float first, float second) {
  std::uint32_t bits;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

template <typename T>
__device__ float2 unpack(std::uint32_t bits) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  }
}

// Two neighbouring elements as they lie in memory.
template <typename T>
using Pair = std::conditional_t<sizeof(T) == 2, std::uint32_t, float2>;

template <typename T>
__device__ Pair<T> pair_of(float first, float second) {
  if constexpr (sizeof(T) == 2) {
    return pack<T>(first, second);
  } else {
    return {first, second};
  }
}

template <typename T>
__device__ float2 unpack(float2 pair) {
  return pair;
}

// The larger of each half.
template <typename T>
__device__ Pair<T> larger_pair(Pair<T> a, Pair<T> b) {
  if constexpr (std::is_same_v<T, bf16>) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, fp16>) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = {fmaxf(a.x, b.x), fmaxf(a.y, b.y)};
  }
  return a;
}

// One element of a view whose dtype is known only at run time. A warp stalls where it first uses a
// load, so the two steps are also offered apart.
template <int kRank, typename... Index>
__device__ std::uint32_t load_bits(const View<kRank>& view, Index... index) {
  const std::int64_t offset = view.offset(index...);
  if (view.dtype == DType::float32) return static_cast<const std::uint32_t*>(view.data)[offset];
  return static_cast<const std::uint16_t*>(view.data)[offset];
}

__device__ inline float bits_to_float(std::uint32_t bits, DType dtype) {
  if (dtype == DType::float32) return __uint_as_float(bits);
  return (dtype == DType::bfloat16 ? unpack<bf16>(bits) : unpack<fp16>(bits)).x;
}

template <int kRank, typename... Index>
__device__ float load_float(const View<kRank>& view, Index... index) {
  return bits_to_float(load_bits(view, index...), view.dtype);
}

// Calls visit(std::type_identity<T>{}) with the T of a 16-bit dtype.
template <typename Visit>
void dispatch_16_bit(DType dtype, Visit&& visit) {
  if (dtype == DType::bfloat16) {
    visit(std::type_identity<bf16>{});
  } else if (dtype == DType::float16) {
    visit(std::type_identity<fp16>{});
  } else {
    unhandled(dtype);
  }
}

// The same in a kernel, for any floating dtype. A trap would cost every caller, so the others are
// left to the host's checks, and are listed so that the compiler asks about a new one.
template <typename Visit>
__device__ void dispatch_float(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::bfloat16: return visit(std::type_identity<bf16>{});
    case DType::float16: return visit(std::type_identity<fp16>{});
    case DType::float32:
    case DType::float8_e4m3fn:
    case DType::int32:
    case DType::int64:
    case DType::uint8:
    case DType::int8:
    case DType::boolean: break;
  }
  return visit(std::type_identity<float>{});
}

template <int kRank, typename... Index>
__device__ void store_float(float value, const View<kRank>& view, Index... index) {
  dispatch_float(view.dtype, [&]<typename T>(std::type_identity<T>) {
    *view.template at<T>(index...) = T(value);
  });
}

}  // namespace merganser::device
