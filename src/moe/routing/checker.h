#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "core/check.h"
#include "moe/routing/problem.h"

namespace merganser::routing {

// Checks an operator's tensors against its indices, and gives their views.
class SlotChecker {
 public:
  // Whether a token has the slots along the indices' last axis, or just one.
  enum class Slots : std::uint8_t { last_axis, one };

  SlotChecker(Check check, std::string_view name, const Tensor& indices, Slots slots);

  [[nodiscard]] int tokens() const { return tokens_; }
  [[nodiscard]] int k() const { return k_; }
  [[nodiscard]] View<1> indices() const { return per_slot(name_, indices_, kIndexTypes); }

  // The size of the last axis. It and the dtype then hold for every matrix.
  int columns(std::string_view name, const Tensor& first);
  [[nodiscard]] int count(std::string_view name, std::int64_t value) const;

  // Each of these passes an absent tensor.
  [[nodiscard]] View<1> per_slot(std::string_view name, const std::optional<Tensor>& tensor,
                                 std::span<const DType> dtypes) const;
  // [..., D], with a row for each token.
  [[nodiscard]] View<2> token_rows(std::string_view name, const Tensor& tensor) const;
  // [N, D], with the rows that the indices name.
  [[nodiscard]] View<2> named_rows(std::string_view name, const std::optional<Tensor>& tensor,
                                   std::int64_t rows) const;

  // The views of outputs, whose shapes and dtypes have been checked.
  [[nodiscard]] View<1> flat(std::string_view name, const std::optional<Tensor>& tensor) const;
  [[nodiscard]] View<2> matrix(std::string_view name, const std::optional<Tensor>& tensor,
                               int rows) const;

 private:
  Check check_;
  std::string_view name_;
  Tensor indices_;
  int token_axes_;
  int tokens_ = 0;
  int k_ = 1;
  int columns_ = 0;
  DType dtype_{};
};

// It acts only under MERGANSER_CHECK=1.
void check_one_to_one(const Check& check, const Tensor& row_of_slot, const Tensor& token_of_row,
                      const Context& context);

}  // namespace merganser::routing
