#pragma once

#include <algorithm>
#include <initializer_list>
#include <type_traits>

#include "device/vector.cuh"
#include "device/warp.cuh"
#include "moe/routing/problem.h"

// What a lane holds of the kSpan columns, from `first` on, that its warp moves at a time. Row -1
// and columns past the end read as zeros, and are not written.
namespace merganser::routing {

template <typename T>
struct AlignedSlice {
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kSpan = kWidth * kWarpSize;

  device::Vector<T> vector{};

  template <device::Reuse kReuse = device::Reuse::none>
  __device__ void load(const View<2>& view, int row, int first, int columns) {
    const int column = first + device::lane_index() * kWidth;
    device::load_aligned_if<kReuse>(row >= 0 && column < columns, vector, view.at<T>(row) + column);
  }

  __device__ float operator[](int i) const { return vector[i]; }

  template <typename Element>
  __device__ static void store(Element element, const View<2>& view, int row, int first,
                               int columns) {
    const int column = first + device::lane_index() * kWidth;
    device::store_aligned_if(row >= 0 && column < columns, device::Vector<T>::from(element),
                             view.at<T>(row) + column);
  }
};

// For any dtype, width and strides. Neighbouring lanes hold neighbouring elements.
struct StridedSlice {
  static constexpr int kSpan = kNarrowestSpan;
  static constexpr int kWidth = kSpan / kWarpSize;

  std::uint32_t bits[kWidth]{};
  DType dtype{};

  template <device::Reuse = device::Reuse::none>
  __device__ void load(const View<2>& view, int row, int first, int columns) {
    dtype = view.dtype;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first + i * kWarpSize + device::lane_index();
      if (row >= 0 && column < columns) bits[i] = device::load_bits(view, row, column);
    }
  }

  __device__ float operator[](int i) const { return device::bits_to_float(bits[i], dtype); }

  template <typename Element>
  __device__ static void store(Element element, const View<2>& view, int row, int first,
                               int columns) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first + i * kWarpSize + device::lane_index();
      if (row >= 0 && column < columns) device::store_float(element(i), view, row, column);
    }
  }
};

// Calls visit(std::type_identity<Slice>{}) with the fastest slice type for all matrices that are
// present.
template <typename Visit>
void dispatch_slice(DType dtype, int columns, std::initializer_list<View<2>> matrices,
                    Visit&& visit) {
  const auto aligned = [](const View<2>& view) { return !view || view.rows_aligned(16); };
  if (columns % kVectorWidth != 0 || !std::ranges::all_of(matrices, aligned))
    return visit(std::type_identity<StridedSlice>{});
  if (dtype == DType::float32) return visit(std::type_identity<AlignedSlice<float>>{});
  device::dispatch_16_bit(dtype, [&]<typename T>(std::type_identity<T>) {
    visit(std::type_identity<AlignedSlice<T>>{});
  });
}

}  // namespace merganser::routing
