#pragma once

#include <cmath>
#include <cstdint>

#include "device/convert.cuh"
#include "device/warp.cuh"
#include "routing/select/problem.h"

namespace merganser::selection {

// A lane's elements of a stretch of a contiguous row, which its warp holds in runs of neighbours.
template <int kRuns>
struct Runs {
  static constexpr int kSize = kRuns * kRunLength;

  int first, columns;
  float values[kSize];  // -inf past the row's end

  __device__ Runs(int start, int columns)
      : first(start + device::lane_index() * kRunLength), columns(columns) {}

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
    for (int i = 0; i < kSize; i += kRunLength)
      count += min(max(columns - column(i), 0), kRunLength);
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
    return i / kRunLength * (kWarpSize * kRunLength) + i % kRunLength;
  }
  [[nodiscard]] __device__ bool present(int i) const { return offset(i) < columns - first; }

  template <bool kAligned>
  __device__ void load_words(const float* own) {
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < kSize; i += kRunLength) {
        float4 run{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        if (present(i)) run = __ldg(reinterpret_cast<const float4*>(own + offset(i)));
        values[i] = run.x, values[i + 1] = run.y, values[i + 2] = run.z, values[i + 3] = run.w;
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
      for (int i = 0; i < kSize; i += kRunLength) {
        uint2 run{lowest * 0x10001, lowest * 0x10001};
        if (present(i)) run = __ldg(reinterpret_cast<const uint2*>(own + offset(i)));
        pairs[i / 2] = run.x, pairs[i / 2 + 1] = run.y;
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

}  // namespace merganser::selection
