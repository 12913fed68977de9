#include "moe/top_k/checker.h"

#include <algorithm>
#include <span>
#include <vector>

#include "core/contents.h"

namespace merganser::topk {

TopKChecker::TopKChecker(const Check& check, std::string_view name, const Tensor& first,
                         std::int64_t k)
    : check_(check), first_(first), rows_(check, name, first), k_(static_cast<int>(k)) {
  const int columns = rows_.shape().columns;
  check.that(k >= 0 && k <= columns, "k", "expected a number from 0 to the last axis of ", name,
             ", which is ", columns, ", got ", k);
}

Matrix TopKChecker::vector(std::string_view name, const Tensor& tensor) const {
  check_.shape(name, tensor, {rows_.shape().columns}, "N");
  return {rows_.weights(name, tensor), rows_.shape()};
}

SlotMatrix TopKChecker::slots(std::string_view name, const Tensor& tensor, DType dtype) const {
  auto shape = first_.shape;
  shape[first_.rank - 1] = k_;
  check_.shape(name, tensor, std::span(shape).first(first_.rank), "..., k");
  check_.dtype(name, tensor, dtype);
  return slots(name, tensor);
}

SlotMatrix TopKChecker::slots(std::string_view name, const Tensor& tensor) const {
  check_.contiguous(name, tensor);
  return {.data = tensor.data, .dtype = tensor.dtype, .k = static_cast<unsigned>(k_)};
}

Refusal unless_contiguous_rows(std::initializer_list<Matrix> matrices) {
  const auto contiguous = [](const Matrix& matrix) {
    return matrix.shape.empty() || matrix.shape.columns == 1 || matrix.view.stride[2] == 1;
  };
  if (std::ranges::all_of(matrices, contiguous)) return {};
  return "needs a stride of 1 along the last axis of every operand";
}

void check_chosen(const Check& check, std::string_view name, const Tensor& indices,
                  std::int64_t columns, const Context& context) {
  std::vector<std::int64_t> entries = entries_to_check(indices, context);
  const std::int64_t k = last_size(indices);
  for (std::int64_t row = 0; row * k < std::ssize(entries); ++row) {
    const auto chosen = std::span(entries).subspan(row * k, k);
    std::ranges::sort(chosen);
    check.that(chosen.back() < columns, name, "expected entries below ", columns, ", got ",
               chosen.back(), " in row ", row);
    const auto twice =
        std::ranges::adjacent_find(std::ranges::lower_bound(chosen, 0), chosen.end());
    if (twice != chosen.end())
      check.fail(name, "expected distinct entries, got ", *twice, " twice in row ", row);
  }
}

}  // namespace merganser::topk
