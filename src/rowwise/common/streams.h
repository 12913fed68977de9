#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/view.h"

namespace merganser::rowwise {

// Checks operands against one of [..., S, D], whose leading axes count tokens, and gives their
// views, which have one axis for those.
class StreamChecker {
 public:
  StreamChecker(const Check& check, std::string_view name, const Tensor& first,
                std::string_view axes)
      : check_(check), first_(first), leading_(first.rank - 2) {
    if (leading_ < 0) check.rank(name, first, 2, axes);
    check.dtype(name, first, kFloatTypes);
    const auto shape = std::span(first.shape).first(first.rank);
    const auto fits = [](std::int64_t size) { return size > 0 && size <= kMaxSize; };
    check.that(std::ranges::all_of(shape.last(2), fits), name, "expected shape [", axes,
               "] with each of the last two from 1 to 2^24, got [", join(shape), "]");
    double tokens = 1;
    for (const std::int64_t size : shape.first(leading_)) tokens *= static_cast<double>(size);
    check.that(tokens <= kMaxSize, name, "expected at most 2^24 tokens, got shape [", join(shape),
               "]");
    tokens_ = static_cast<int>(tokens);
  }

  [[nodiscard]] int tokens() const { return tokens_; }
  [[nodiscard]] int streams() const { return static_cast<int>(first_.shape[leading_]); }
  [[nodiscard]] int columns() const { return static_cast<int>(first_.shape[leading_ + 1]); }

  // That it has the tokens' axes, and then these. An absent one passes.
  void operand(std::string_view name, const std::optional<Tensor>& tensor,
               std::initializer_list<std::int64_t> last, std::string_view axes, DType dtype) const {
    if (!tensor) return;
    std::vector<std::int64_t> shape(first_.shape.begin(), first_.shape.begin() + leading_);
    shape.insert(shape.end(), last);
    check_.shape(name, *tensor, shape, axes);
    check_.dtype(name, *tensor, dtype);
  }

  // These take operands whose shapes have been checked.
  template <int kRank>
  [[nodiscard]] View<kRank> view(std::string_view name, const Tensor& tensor) const {
    View<kRank> view;
    view.data = tensor.data;
    view.dtype = tensor.dtype;
    view.stride[0] = check_.merged_stride(name, tensor, leading_);
    std::copy_n(tensor.strides.begin() + leading_, kRank - 1, view.stride + 1);
    return view;
  }
  [[nodiscard]] float* floats(std::string_view name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return nullptr;
    check_.contiguous(name, *tensor);
    return static_cast<float*>(tensor->data);
  }

 private:
  static constexpr int kMaxSize = 1 << 24;

  const Check& check_;
  const Tensor& first_;
  int leading_;
  int tokens_ = 0;
};

// Contiguous floats, as launch_weight_sum takes its partial sums.
inline View<3> float_rows(float* data, std::int64_t stride) {
  View<3> rows;
  rows.data = data;
  rows.stride[0] = stride;
  rows.stride[2] = 1;
  return rows;
}

// And the gradient of a vector.
inline View<3> as_one_row(const View<1>& vector) {
  View<3> rows;
  rows.data = vector.data;
  rows.dtype = vector.dtype;
  rows.stride[2] = vector.stride[0];
  return rows;
}

#ifdef __CUDACC__
// As in rms_norm, a sum of squares that has overflowed gives NaN.
__device__ inline float inverse_root(float mean_square, float eps) {
  return rsqrtf(mean_square + fmaf(mean_square, 0, eps));
}

__device__ inline float inverse_rms(float squares, int count, float eps) {
  return inverse_root(squares / static_cast<float>(count), eps);
}
#endif

}  // namespace merganser::rowwise
