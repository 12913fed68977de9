#include "moe/routing/checker.h"

#include <algorithm>
#include <vector>

#include "core/contents.h"

namespace merganser::routing {

SlotChecker::SlotChecker(Check check, std::string_view name, const Tensor& indices, Slots slots)
    : check_(check), name_(name), indices_(indices), token_axes_(indices.rank) {
  check.dtype(name, indices, kIndexTypes);
  if (slots == Slots::last_axis) {
    if (indices.rank == 0) check.rank(name, indices, 1, "..., K");
    k_ = count(name, indices.shape[--token_axes_]);
  }
  tokens_ = 1;
  for (int axis = 0; axis < token_axes_; ++axis)
    tokens_ = count(name, std::int64_t{tokens_} * count(name, indices.shape[axis]));
  check.that(indices.numel() <= kMaxCount, name, "expected at most 2^30 entries, got ",
             indices.numel());
}

int SlotChecker::count(std::string_view name, std::int64_t value) const {
  check_.that(value >= 0 && value <= kMaxCount, name, "expected a size from 0 to 2^30, got ",
              value);
  return static_cast<int>(value);
}

int SlotChecker::columns(std::string_view name, const Tensor& first) {
  if (first.rank == 0) check_.rank(name, first, 1, "..., D");
  check_.dtype(name, first, kFloatTypes);
  dtype_ = first.dtype;
  return columns_ = count(name, first.shape[first.rank - 1]);
}

View<1> SlotChecker::per_slot(std::string_view name, const std::optional<Tensor>& tensor,
                              std::span<const DType> dtypes) const {
  if (!tensor) return {};
  check_.shape(name, *tensor, std::span(indices_.shape).first(indices_.rank), "..., K");
  check_.dtype(name, *tensor, dtypes);
  return flat(name, tensor);
}

View<1> SlotChecker::flat(std::string_view name, const std::optional<Tensor>& tensor) const {
  View<1> view;
  if (!tensor) return view;
  view.data = tensor->data;
  view.dtype = tensor->dtype;
  view.stride[0] = check_.merged_stride(name, *tensor, tensor->rank);
  return view;
}

View<2> SlotChecker::token_rows(std::string_view name, const Tensor& tensor) const {
  std::array<std::int64_t, Tensor::kMaxRank + 1> shape{};
  std::ranges::copy(indices_.shape, shape.begin());
  shape[token_axes_] = columns_;
  check_.shape(name, tensor, std::span(shape).first(token_axes_ + 1), "..., D");
  check_.dtype(name, tensor, dtype_);
  return matrix(name, tensor, tokens_);
}

View<2> SlotChecker::named_rows(std::string_view name, const std::optional<Tensor>& tensor,
                                std::int64_t rows) const {
  if (!tensor) return {};
  check_.shape(name, *tensor, {rows, columns_}, "N, D");
  check_.dtype(name, *tensor, dtype_);
  return matrix(name, tensor, count(name, rows));
}

View<2> SlotChecker::matrix(std::string_view name, const std::optional<Tensor>& tensor,
                            int rows) const {
  if (!tensor) return {};
  check_.that(std::int64_t{rows} * ceil_div(columns_, kNarrowestSpan) <= kMaxCount, name,
              "expected at most 2^30 spans of up to ", kNarrowestSpan, " columns, got ", rows,
              " rows of ", columns_);
  View<2> view;
  view.data = tensor->data;
  view.dtype = tensor->dtype;
  view.stride[0] = check_.merged_stride(name, *tensor, tensor->rank - 1);
  view.stride[1] = tensor->strides[tensor->rank - 1];
  return view;
}

void check_one_to_one(const Check& check, const Tensor& row_of_slot, const Tensor& token_of_row,
                      const Context& context) {
  const std::vector<std::int64_t> tokens = entries_to_check(token_of_row, context);
  const std::vector<std::int64_t> rows = entries_to_check(row_of_slot, context);
  const std::int64_t k = row_of_slot.shape[row_of_slot.rank - 1];
  std::vector<std::int64_t> slot_of_row(tokens.size(), -1);
  for (std::int64_t slot = 0; slot < std::ssize(rows); ++slot) {
    const std::int64_t row = rows[slot];
    if (row < 0 || row >= std::ssize(tokens)) continue;
    check.that(slot_of_row[row] < 0, "row_of_slot",
               "expected distinct rows with token_of_row, got ", row, " in entries ",
               slot_of_row[row], " and ", slot);
    slot_of_row[row] = slot;
  }
  for (std::size_t row = 0; row < tokens.size(); ++row) {
    const std::int64_t token = slot_of_row[row] < 0 ? -1 : slot_of_row[row] / k;
    check.that(std::max<std::int64_t>(tokens[row], -1) == token, "token_of_row", "expected entry ",
               row, " to be ", token, ", as row_of_slot has it, got ", tokens[row]);
  }
}

}  // namespace merganser::routing
