#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/view.h"

// Every operand of a row operator is seen as [outer, head, column], where a head is an index along
// the last axis but one. Weights have a stride of zero along the axes that they lack.
namespace merganser::rowwise {

using Rows = View<3>;

struct RowIndex {
  int outer;
  int head;
};

struct RowShape {
  int rows;
  int heads;
  int columns;

  [[nodiscard]] MERGANSER_HOST_DEVICE RowIndex index(unsigned row) const {
    return {.outer = static_cast<int>(row / heads), .head = static_cast<int>(row % heads)};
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

 private:
  [[nodiscard]] Rows merged(std::string_view name, const Tensor& tensor) const;

  const Check& check_;
  const Tensor& first_;
  RowShape shape_{};
};

}  // namespace merganser::rowwise
