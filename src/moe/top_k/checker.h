#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "core/check.h"
#include "moe/top_k/problem.h"

namespace merganser::topk {

// Checks operands against one of [..., N], and gives their views.
class TopKChecker {
 public:
  TopKChecker(const Check& check, std::string_view name, const Tensor& first, std::int64_t k);

  [[nodiscard]] int k() const { return k_; }
  [[nodiscard]] Matrix matrix(std::string_view name, const Tensor& tensor) const {
    return {rows_.rows(name, tensor), rows_.shape()};
  }
  // One row that serves them all.
  [[nodiscard]] Matrix vector(std::string_view name, const Tensor& tensor) const;
  [[nodiscard]] SlotMatrix slots(std::string_view name, const Tensor& tensor, DType dtype) const;

  // The views of outputs, whose shapes and dtypes have been checked.
  [[nodiscard]] Matrix view(std::string_view name, const Tensor& tensor) const {
    return {rows_.view(name, tensor), rows_.shape()};
  }
  [[nodiscard]] SlotMatrix slots(std::string_view name, const Tensor& tensor) const;

 private:
  const Check& check_;
  const Tensor& first_;
  rowwise::RowChecker rows_;
  int k_;
};

inline std::int64_t last_size(const Tensor& tensor) {
  return tensor.rank == 0 ? 0 : tensor.shape[tensor.rank - 1];
}

Refusal unless_contiguous_rows(std::initializer_list<Matrix> matrices);

// Under MERGANSER_CHECK=1: that each row of [..., k] names columns that exist, and none twice.
void check_chosen(const Check& check, std::string_view name, const Tensor& indices,
                  std::int64_t columns, const Context& context);

}  // namespace merganser::topk
