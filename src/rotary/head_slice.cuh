#pragma once

#include <cmath>
#include <type_traits>

#include "device/vector.cuh"
#include "rotary/rotation.h"

namespace merganser::rotary {

// Four neighbours of any floating dtype, at an offset that is a multiple of four.
template <int kRank>
__device__ void load_four(float* to, const View<kRank>& view, std::int64_t offset) {
  device::dispatch_float(view.dtype, [&]<typename T>(std::type_identity<T>) {
    struct alignas(4 * sizeof(T)) Four {
      device::Pair<T> low, high;
    };
    const Four four = *reinterpret_cast<const Four*>(static_cast<const T*>(view.data) + offset);
    const float2 low = device::unpack<T>(four.low);
    const float2 high = device::unpack<T>(four.high);
    to[0] = low.x, to[1] = low.y, to[2] = high.x, to[3] = high.y;
  });
}

// A thread's two vectors of a head, which hold whole pairs. They turn both, or neither.
class HeadSlice {
 public:
  static constexpr int kChannels = 2 * kVectorWidth;
  // A thread takes its slice of so many heads, which share the angles.
  static constexpr int kHeads = 2;

  using Values = float[kChannels];

  __device__ HeadSlice(const Rotation& rotation, int index)
      : rotation_(rotation), first_(index * kVectorWidth), turns_(first_ < rotation.pairs) {}

  // Where the first vector starts, or the second.
  [[nodiscard]] __device__ int channel(int vector) const {
    const Rotation& r = rotation_;
    const auto pairs = static_cast<int>(r.pairs);
    if (turns_) return static_cast<int>(r.offset) + first_ + vector * pairs;
    return static_cast<int>(r.still(first_ - pairs + vector * (r.size / 2 - pairs)));
  }

  __device__ void load_angles(unsigned batch, unsigned token) {
    if (!turns_) return;
    const Rotation& r = rotation_;
    const std::int64_t row = r.table_row(batch, token);
    if (row < 0) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) cos_[i] = sin_[i] = NAN;
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t pair = r.interleaved ? (first_ + half * r.pairs) / 2 : first_ + 4 * half;
      load_four(cos_ + 4 * half, r.cos, r.cos.offset(batch, row) + pair);
      load_four(sin_ + 4 * half, r.sin, r.sin.offset(batch, row) + pair);
    }
  }

  __device__ void turn(Values& x) const {
    if (!turns_) return;
    if (rotation_.interleaved) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) turn_pair(i, x[2 * i], x[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) turn_pair(i, x[i], x[kVectorWidth + i]);
    }
  }

 private:
  __device__ void turn_pair(int angle, float& first, float& second) const {
    const float sin = sin_[angle] * rotation_.direction;
    const float turned = fmaf(first, cos_[angle], -second * sin);
    second = fmaf(second, cos_[angle], first * sin);
    first = turned;
  }

  const Rotation& rotation_;
  int first_;
  bool turns_;
  float cos_[kVectorWidth]{};
  float sin_[kVectorWidth]{};
};

}  // namespace merganser::rotary
