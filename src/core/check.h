#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "core/dtype.h"
#include "core/text.h"
#include "merganser/context.h"
#include "merganser/error.h"
#include "merganser/tensor.h"

namespace merganser {

inline constexpr std::array kFloatTypes{DType::bfloat16, DType::float16, DType::float32};
inline constexpr std::array kIndexTypes{DType::int32, DType::int64};

struct Operand {
  std::string_view name;
  const Tensor* tensor;
  bool written;
};

// Argument checks whose errors read "[operator] argument: expected ..., got ...".
class Check {
 public:
  explicit constexpr Check(std::string_view op) : op_(op) {}

  template <typename... Parts>
  [[noreturn]] void fail(std::string_view argument, const Parts&... complaint) const {
    throw InvalidArgument(concat("[", op_, "] ", argument, ": ", complaint...));
  }

  template <typename... Parts>
  void that(bool holds, std::string_view argument, const Parts&... complaint) const {
    if (!holds) fail(argument, complaint...);
  }

  // `axes` spells the expected shape for the reader, as in "B, T, H, K".
  void rank(std::string_view argument, const Tensor& tensor, int rank, std::string_view axes) const;
  void shape(std::string_view argument, const Tensor& tensor, std::span<const std::int64_t> shape,
             std::string_view axes) const;
  void shape(std::string_view argument, const Tensor& tensor,
             std::initializer_list<std::int64_t> sizes, std::string_view axes) const {
    shape(argument, tensor, std::span(sizes), axes);
  }
  void dtype(std::string_view argument, const Tensor& tensor, std::span<const DType> allowed) const;
  void dtype(std::string_view argument, const Tensor& tensor, DType expected) const {
    dtype(argument, tensor, std::span(&expected, 1));
  }

  // Both its shape and its dtype. An absent one passes.
  void operand(std::string_view argument, const std::optional<Tensor>& tensor,
               std::initializer_list<std::int64_t> sizes, std::string_view axes,
               std::span<const DType> allowed) const;
  void contiguous(std::string_view argument, const Tensor& tensor) const;
  // The one stride of its first `axes` axes, or zero if they hold at most one element.
  [[nodiscard]] std::int64_t merged_stride(std::string_view argument, const Tensor& tensor,
                                           int axes) const;

  // For the bindings, which meet the dtypes of frameworks.
  [[nodiscard]] DType dtype_named(std::string_view argument, std::string_view name) const {
    const auto found = find_dtype([&](DType dtype) { return traits_of(dtype).name == name; });
    if (!found) unknown_dtype(argument, name);
    return *found;
  }
  [[noreturn]] void unknown_dtype(std::string_view argument, std::string_view dtype) const {
    fail(argument,
         "expected a 16- or 32-bit float, int32 or int64 for indices, or a dtype of one byte for "
         "masks and quantised values, got ",
         dtype);
  }

  // Every operand is real memory on `device`, and what is written overlaps nothing.
  void memory(std::span<const Operand> operands, Device device) const;
  void workspace(const Context& context, std::size_t needed) const;

  // These act only under MERGANSER_CHECK=1, and then wait for the stream. Indices lie in
  // [0, limit) or equal `none`, slots may be negative too, and boundaries rise within [0, limit].
  void indices(std::string_view argument, const Tensor& tensor, std::int64_t limit,
               std::int64_t none, const Context& context) const;
  void slots(std::string_view argument, const Tensor& tensor, std::int64_t limit,
             std::optional<std::int64_t> none, const Context& context) const;
  void boundaries(std::string_view argument, const Tensor& tensor, std::int64_t limit,
                  const Context& context) const;

 private:
  std::string_view op_;
};

}  // namespace merganser
