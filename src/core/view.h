#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/host_device.h"
#include "merganser/tensor.h"

namespace merganser {

// What a kernel keeps of a checked tensor. An absent operand has null data.
template <int kRank>
struct View {
  void* data = nullptr;
  std::int64_t stride[kRank]{};
  DType dtype = DType::float32;

  View() = default;
  explicit View(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {
    // An axis of one element may come with any stride; zero keeps it out of alignment tests.
    for (int axis = 0; axis < kRank; ++axis) {
      stride[axis] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
    }
  }
  explicit View(const std::optional<Tensor>& tensor) : View(tensor ? View(*tensor) : View()) {}

  MERGANSER_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // The offset in elements of an index, or of the slice that a shorter index names.
  template <typename... Index>
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= kRank);
    int axis = 0;
    std::int64_t sum = 0;
    ((sum += stride[axis++] * static_cast<std::int64_t>(index)), ...);
    return sum;
  }

  template <typename T, typename... Index>
  [[nodiscard]] MERGANSER_HOST_DEVICE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  // Whether rows are contiguous and each starts at a multiple of `bytes`.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool rows_aligned(int bytes) const {
    auto bits = reinterpret_cast<std::uintptr_t>(data);
    for (int axis = 0; axis + 1 < kRank; ++axis) bits |= stride[axis] * size_of(dtype);
    return stride[kRank - 1] == 1 && bits % bytes == 0;
  }
};

template <int kRank>
bool tma_can_address(const View<kRank>& view) {
  constexpr std::int64_t kMaxStrideBytes = std::int64_t{1} << 40;
  return view.rows_aligned(16) && std::ranges::all_of(view.stride, [&](std::int64_t stride) {
           return stride >= 0 && stride * size_of(view.dtype) < kMaxStrideBytes;
         });
}

template <int kRank, typename... Index>
MERGANSER_HOST_DEVICE std::int64_t load_index(const View<kRank>& indices, Index... index) {
  return indices.dtype == DType::int64 ? *indices.template at<std::int64_t>(index...)
                                       : *indices.template at<std::int32_t>(index...);
}

}  // namespace merganser
