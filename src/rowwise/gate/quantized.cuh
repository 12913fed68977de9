#pragma once

#include <cstdint>

#include "device/math.cuh"
#include "device/transposed_reduce.cuh"
#include "device/vector.cuh"
#include "rowwise/gate/quantized.h"

namespace merganser::rowwise {

// That neighbouring threads need for a group, with a vector each.
inline constexpr int kGroupLanes = Quantized::kGroup / kVectorWidth;

// A statistic for RowReduce: the largest magnitude_bits.
struct Largest {
  std::uint32_t bits = 0;

  template <typename T>
  __device__ static Largest of(const device::Vector<T>& vector) {
    if constexpr (sizeof(T) == 2) {
      // The bits of 16-bit magnitudes are in the same order, so pairs are compared as they are.
      std::uint32_t both = 0;
#pragma unroll
      for (const std::uint32_t pair : vector.pairs) both = __vmaxu2(both, pair & 0x7fff7fff);
      return {fp8::magnitude_bits(device::unpack<T>(max(both >> 16, both & 0xffff)).x)};
    } else {
      float least = 0;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i)
        least = device::min_keeping_nan(least, -fabsf(vector[i]));
      return {fp8::magnitude_bits(least)};
    }
  }

  __device__ Largest operator+(Largest other) const { return {max(bits, other.bits)}; }
};

// A thread's stores to one row. Columns past its end are left out.
class QuantizedRow {
 public:
  __device__ QuantizedRow(const Quantized& to, RowIndex at, int columns)
      : to_(to),
        at_(at),
        values_(to.values.at<std::uint8_t>(at.outer, at.head)),
        columns_(columns) {}

  // The vector that starts a row or a group stores its scale too.
  template <typename T>
  __device__ void store(const device::Vector<T>& vector, const fp8::Quantizer& quantizer,
                        int column) const {
    if (column % Quantized::kGroup == 0 && (to_.groups || column == 0))
      store_scale(quantizer, column);
    auto y = device::Vector<float>::from([&](int i) { return vector[i]; });
    if (to_.static_scale != nullptr)
      y = device::Vector<float>::from([&](int i) { return quantizer.saturated(y[i]); });
    store_values(y, quantizer, column);
  }

  // By whole warps, in which each kGroupLanes lanes have four groups, at column(0) to column(3). A
  // lane finds the scale of only one.
  template <typename T>
  __device__ void store_groups(const device::Vector<T> (&y)[4], const Largest (&largest)[4],
                               auto column) const {
    const fp8::Quantizer own = to_.quantizer(device::transposed_sum<kGroupLanes>(largest).bits);
    if (const int lane = device::lane_index() % kGroupLanes; lane < 4)
      store_scale(own, column(lane) - lane * kVectorWidth);
#pragma unroll
    for (int v = 0; v < 4; ++v) store_values(y[v], own.from_lane(v, 4), column(v));
  }

 private:
  __device__ void store_scale(const fp8::Quantizer& quantizer, int column) const {
    if (column < columns_)
      *to_.scales.at<float>(at_.outer, at_.head, column / Quantized::kGroup) = quantizer.scale();
  }

  template <typename T>
  __device__ void store_values(const device::Vector<T>& y, const fp8::Quantizer& quantizer,
                               int column) const {
    if (column >= columns_) return;
    const uint2 words{quantizer.values(y[0], y[1], y[2], y[3]),
                      quantizer.values(y[4], y[5], y[6], y[7])};
    if (to_.regular) {
      *reinterpret_cast<uint2*>(values_ + column) = words;
      return;
    }
    const std::uint64_t bytes = std::uint64_t{words.y} << 32 | words.x;
#pragma unroll 1
    for (int i = 0; i < min(columns_ - column, kVectorWidth); ++i)
      values_[(column + i) * to_.values.stride[2]] = bytes >> 8 * i;
  }

  const Quantized& to_;
  RowIndex at_;
  std::uint8_t* values_;
  int columns_;
};

}  // namespace merganser::rowwise
