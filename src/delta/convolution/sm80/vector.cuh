#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/view.h"
#include "device/convert.cuh"

// A thread's channels of one token: 16 bytes of them, or just one where rows are not aligned.
namespace merganser::delta::convolution::sm80 {

inline constexpr int kVectorBytes = 16;

template <int kChannels>
struct Floats {
  float values[kChannels];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// The channels as they lie in memory.
template <typename T, int kChannels>
struct alignas(std::min<std::size_t>(kChannels * sizeof(T), kVectorBytes)) ChannelVector {
  device::Pair<T> pairs[kChannels / 2];

  __device__ static ChannelVector from(const Floats<kChannels>& floats) {
    ChannelVector vector;
#pragma unroll
    for (int i = 0; i < kChannels; i += 2)
      vector.pairs[i / 2] = device::pair_of<T>(floats[i], floats[i + 1]);
    return vector;
  }

  __device__ Floats<kChannels> floats() const {
    Floats<kChannels> floats;
#pragma unroll
    for (int i = 0; i < kChannels; i += 2) {
      const float2 pair = device::unpack<T>(pairs[i / 2]);
      floats[i] = pair.x;
      floats[i + 1] = pair.y;
    }
    return floats;
  }
};

template <typename T>
struct ChannelVector<T, 1> {
  T value;

  __device__ static ChannelVector from(const Floats<1>& floats) { return {T(floats[0])}; }
  __device__ Floats<1> floats() const { return {{static_cast<float>(value)}}; }
};

template <int kChannels, typename T>
__device__ ChannelVector<T, kChannels> load_vector(const T* address) {
  return *reinterpret_cast<const ChannelVector<T, kChannels>*>(address);
}

template <typename T, int kChannels>
__device__ void store_vector(const Floats<kChannels>& floats, T* address) {
  *reinterpret_cast<ChannelVector<T, kChannels>*>(address) =
      ChannelVector<T, kChannels>::from(floats);
}

// Channels of any dtype and stride, or zeros if there are none. A warp stalls where it first uses a
// load, so several of these are made before any is converted.
template <int kChannels>
class Fetched {
 public:
  __device__ Fetched(const View<1>& source, int channel) : dtype_(source.dtype) {
    if (!source) return;
    if (dtype_ == DType::float32) {
      gather(source.at<std::uint32_t>(channel), source.stride[0]);
    } else {
      gather(source.at<std::uint16_t>(channel), source.stride[0]);
    }
  }

  __device__ Floats<kChannels> floats() const {
    Floats<kChannels> floats;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) floats[i] = device::bits_to_float(bits_[i], dtype_);
    return floats;
  }

 private:
  __device__ void gather(const auto* address, std::int64_t stride) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i, address += stride) bits_[i] = *address;
  }

  std::uint32_t bits_[kChannels]{};
  DType dtype_;
};

// To any dtype and stride, or to nowhere if the target is absent.
template <int kChannels>
__device__ void store_channels(const Floats<kChannels>& floats, const View<1>& target,
                               int channel) {
  if (!target) return;
  device::dispatch_float(target.dtype, [&]<typename T>(std::type_identity<T>) {
    T* address = target.at<T>(channel);
    if (kChannels > 1 && target.rows_aligned(alignof(ChannelVector<T, kChannels>)))
      return store_vector(floats, address);
#pragma unroll
    for (int i = 0; i < kChannels; ++i, address += target.stride[0]) *address = T(floats[i]);
  });
}

inline bool can_vectorize(int channels, const auto&... views) {
  return (
      (views.rows_aligned(kVectorBytes) && channels % (kVectorBytes / size_of(views.dtype)) == 0) &&
      ...);
}

// Calls visit.operator()<T, kChannels>() with the widest vector allowed.
void dispatch_vector(DType dtype, bool vectorized, const auto& visit) {
  const auto with_type = [&]<typename T>(std::type_identity<T>) {
    if (vectorized) return visit.template operator()<T, kVectorBytes / sizeof(T)>();
    visit.template operator()<T, 1>();
  };
  if (dtype == DType::float32) return with_type(std::type_identity<float>{});
  device::dispatch_16_bit(dtype, with_type);
}

}  // namespace merganser::delta::convolution::sm80
