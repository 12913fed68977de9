#include "merganser/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/dtype.h"
#include "core/text.h"
#include "merganser/error.h"

namespace merganser {

// Kernels call size_of, so it compares where a switch might become a table in memory.
static_assert(!find_dtype([](DType dtype) { return 8 * size_of(dtype) != traits_of(dtype).bits; }),
              "size_of disagrees with traits_of");

Tensor::Tensor(void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
               std::span<const std::int64_t> strides)
    : data(data), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  if (rank > kMaxRank) {
    throw InvalidArgument(concat("a tensor has at most ", kMaxRank, " axes, got ", rank));
  }
  if (!strides.empty() && strides.size() != shape.size()) {
    throw InvalidArgument(concat("a tensor of ", rank, " axes got ", strides.size(), " strides"));
  }
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    throw InvalidArgument(concat("a tensor's sizes cannot be negative, got [", join(shape), "]"));
  }
  std::int64_t dense_stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    this->shape[axis] = shape[axis];
    this->strides[axis] = strides.empty() ? dense_stride : strides[axis];
    dense_stride *= shape[axis];
  }
}

std::int64_t Tensor::numel() const {
  return std::accumulate(shape.begin(), shape.begin() + rank, std::int64_t{1}, std::multiplies());
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << traits_of(dtype).name;
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.type == DeviceType::cpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

}  // namespace merganser
