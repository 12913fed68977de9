#pragma once

#include <cmath>
#include <cstdint>

#include "device/convert.cuh"
#include "device/warp.cuh"
#include "moe/top_k/problem.h"

namespace merganser::topk {

// A lane's elements of a chunk of a contiguous row: kLoads coalesced loads of kLoadWidth each.
template <int kLoads>
struct LaneSlice {
  static constexpr int kSize = kLoads * kLoadWidth;

  int first, columns;
  float values[kSize];  // -inf past the row's end

  __device__ LaneSlice(int start, int columns)
      : first(start + device::lane_index() * kLoadWidth), columns(columns) {}

  [[nodiscard]] __device__ int column(unsigned i) const { return first + offset(i); }

  // A bit for each element that lies in the row and passes test(i).
  template <typename Test>
  [[nodiscard]] __device__ unsigned passing(Test test) const {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (test(i)) bits |= 1U << i;
    }
    if (present(kSize - 1)) return bits;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kSize; i += kLoadWidth)
      count += min(max(columns - column(i), 0), kLoadWidth);
    return bits & ((1U << count) - 1);
  }

  template <bool kAligned>
  __device__ void load(const View<1>& row) {
    if (row.dtype == DType::float32) {
      load_words<kAligned>(static_cast<const float*>(row.data) + first);
    } else {
      load_halves<kAligned>(static_cast<const std::uint16_t*>(row.data) + first, row.dtype);
    }
  }

 private:
  __device__ static int offset(unsigned i) {
    return i / kLoadWidth * (kWarpSize * kLoadWidth) + i % kLoadWidth;
  }
  [[nodiscard]] __device__ bool present(int i) const { return offset(i) < columns - first; }

  template <bool kAligned>
  __device__ void load_words(const float* own) {
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kSize; i += kLoadWidth) {
        float4 loaded{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        if (present(i)) loaded = __ldg(reinterpret_cast<const float4*>(own + offset(i)));
        values[i] = loaded.x, values[i + 1] = loaded.y, values[i + 2] = loaded.z,
        values[i + 3] = loaded.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = present(i) ? __ldg(own + offset(i)) : -INFINITY;
    }
  }

  // Every load starts before the first conversion, which waits for its own.
  template <bool kAligned>
  __device__ void load_halves(const std::uint16_t* own, DType dtype) {
    const std::uint32_t lowest = dtype == DType::bfloat16 ? 0xff80 : 0xfc00;  // -inf
    std::uint32_t pairs[kSize / 2];
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kSize; i += kLoadWidth) {
        uint2 loaded{lowest * 0x10001, lowest * 0x10001};
        if (present(i)) loaded = __ldg(reinterpret_cast<const uint2*>(own + offset(i)));
        pairs[i / 2] = loaded.x, pairs[i / 2 + 1] = loaded.y;
      }
    } else {
      const auto half = [&](int i) { return present(i) ? __ldg(own + offset(i)) : lowest; };
#pragma unroll
      for (int i = 0; i < kSize; i += 2) pairs[i / 2] = half(i) | half(i + 1) << 16;
    }
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const float2 pair = dtype == DType::bfloat16 ? device::unpack<device::bf16>(pairs[i / 2])
                                                   : device::unpack<device::fp16>(pairs[i / 2]);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }
};

}  // namespace merganser::topk
