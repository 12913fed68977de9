#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/divisor.h"
#include "core/view.h"

// Every operand of a row operator is seen as [outer, head, column], where a head is an index along
// the last axis but one. Weights have a stride of zero along the axes that they lack.
namespace merganser::rowwise {

using Rows = View<3>;

struct RowIndex {
  unsigned outer;
  unsigned head;
};

struct RowShape {
  int rows;
  int heads;
  int columns;
  Divisor by_heads = Divisor(heads);

  [[nodiscard]] MERGANSER_HOST_DEVICE RowIndex index(unsigned row) const {
    return {.outer = by_heads.quotient(row), .head = by_heads.remainder(row)};
  }
  [[nodiscard]] bool empty() const { return rows == 0 || columns == 0; }
};

// Checks operands against the first one, and gives their views.
class RowChecker {
 public:
  RowChecker(const Check& check, std::string_view name, const Tensor& first);

  [[nodiscard]] RowShape shape() const { return shape_; }

  // An operand shaped like the first.
  [[nodiscard]] Rows rows(std::string_view name, const Tensor& tensor) const;
  [[nodiscard]] Rows rows(std::string_view name, const std::optional<Tensor>& tensor) const {
    return tensor ? rows(name, *tensor) : Rows();
  }
  // An operand with one element for each row.
  [[nodiscard]] Rows per_row(std::string_view name, const Tensor& tensor,
                             std::span<const DType> dtypes) const;
  // An operand of [N] or [H, N].
  [[nodiscard]] Rows weights(std::string_view name, const std::optional<Tensor>& tensor) const;

  // The same views of operands that a statement of outputs has checked. `view` takes weights too.
  [[nodiscard]] Rows view(std::string_view name, const std::optional<Tensor>& tensor) const;
  [[nodiscard]] Rows per_row(std::string_view name, std::optional<Tensor> tensor) const {
    if (tensor) tensor->shape[tensor->rank++] = 1;
    return view(name, tensor);
  }

 private:
  const Check& check_;
  const Tensor& first_;
  RowShape shape_{};
};

}  // namespace merganser::rowwise
