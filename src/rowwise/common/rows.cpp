#include "rowwise/common/rows.h"

#include <limits>
#include <span>

namespace merganser::rowwise {
namespace {

constexpr std::int64_t kMaxRows = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxColumns = std::int64_t{1} << 30;

Rows view_of(const Tensor& tensor, std::int64_t outer_stride) {
  const auto stride = [&](int from_end) {
    const int axis = tensor.rank - from_end;
    return axis < 0 || tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  };
  Rows view;
  view.data = tensor.data;
  view.dtype = tensor.dtype;
  view.stride[0] = outer_stride;
  view.stride[1] = stride(2);
  view.stride[2] = stride(1);
  return view;
}

}  // namespace

RowChecker::RowChecker(const Check& check, std::string_view name, const Tensor& first)
    : check_(check), first_(first) {
  check.that(first.rank > 0, name, "expected at least one axis, got a scalar");
  const std::int64_t columns = first.shape[first.rank - 1];
  const std::int64_t heads = first.rank > 1 ? first.shape[first.rank - 2] : 1;
  const std::int64_t rows = columns == 0 ? 0 : first.numel() / columns;
  check.that(columns <= kMaxColumns, name, "expected rows of at most 2^30, got ", columns);
  check.that(rows <= kMaxRows && heads <= kMaxRows, name, "expected fewer than 2^31 rows, got ",
             std::max(rows, heads));
  shape_ = {.rows = static_cast<int>(rows),
            .heads = static_cast<int>(heads),
            .columns = static_cast<int>(columns)};
}

Rows RowChecker::rows(std::string_view name, const Tensor& tensor) const {
  check_.shape(name, tensor, std::span(first_.shape).first(first_.rank), "..., N");
  check_.dtype(name, tensor, kFloatTypes);
  return view(name, tensor);
}

Rows RowChecker::per_row(std::string_view name, const Tensor& tensor,
                         std::span<const DType> dtypes) const {
  check_.shape(name, tensor, std::span(first_.shape).first(first_.rank - 1), "...");
  check_.dtype(name, tensor, dtypes);
  return per_row(name, tensor);
}

Rows RowChecker::view(std::string_view name, const std::optional<Tensor>& tensor) const {
  if (!tensor) return {};
  return view_of(*tensor,
                 shape_.empty() ? 0 : check_.merged_stride(name, *tensor, tensor->rank - 2));
}

Rows RowChecker::weights(std::string_view name, const std::optional<Tensor>& tensor) const {
  if (!tensor) return {};
  if (tensor->rank > 1 && first_.rank > 1) {
    check_.shape(name, *tensor, {shape_.heads, shape_.columns}, "H, N");
  } else {
    check_.shape(name, *tensor, {shape_.columns}, "N");
  }
  check_.dtype(name, *tensor, kFloatTypes);
  return view_of(*tensor, 0);
}

}  // namespace merganser::rowwise
