#pragma once

#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/view.h"
#include "gemm/common/axes.h"
#include "merganser/gemm.h"

namespace merganser::matmul {

// The sizes of a tensor, or of one that is yet to be made.
struct Shape {
  int rank = 0;
  std::array<std::int64_t, Tensor::kMaxRank> sizes{};

  [[nodiscard]] std::span<const std::int64_t> span() const { return std::span(sizes).first(rank); }
};

// A tensor as [batch, row, column].
View<3> as_rows(const Check& check, std::string_view name, const std::optional<Tensor>& tensor);

// Whether the backward pass needs the pre-activation.
inline bool is_activated(std::optional<Activation> activation, bool gated) {
  return gated || activation.value_or(Activation::identity) != Activation::identity;
}

// The limit that a call's gate_limit stands for. `gate` names the option that asks for a gate.
float check_gate_limit(const Check& check, std::optional<double> limit, Activation activation,
                       bool gated, std::string_view gate);

// Checks the two operands of a product, and then every other tensor against them.
class ProductChecker {
 public:
  struct Operand {
    std::string_view name;
    const Tensor& tensor;
    bool transposed = false;
  };

  // a is [..., M, K] or [K], and b is [..., K, N], unless they are transposed.
  ProductChecker(Check check, const Operand& a, const Operand& b,
                 std::span<const DType> dtypes = kFloatTypes);
  // A layer: x is [..., K], and the weight [N, K].
  static ProductChecker of_layer(Check check, std::string_view x_name, const Tensor& x,
                                 std::string_view weight_name, const Tensor& weight);

  // The operands, as [..., M, K] and [..., N, K].
  [[nodiscard]] const Tensor& a() const { return a_; }
  [[nodiscard]] const Tensor& b() const { return b_; }
  [[nodiscard]] std::int64_t m() const { return rows_of(a_); }
  [[nodiscard]] std::int64_t n() const { return rows_of(b_); }
  [[nodiscard]] std::int64_t k() const { return columns_of(a_); }

  // Lets a further tensor's leading axes broadcast with the operands'.
  void join_batches(std::string_view name, const Tensor& tensor);

  // Of every batch together.
  [[nodiscard]] Shape shape(std::int64_t rows, std::int64_t columns) const;
  [[nodiscard]] Shape shape(std::int64_t columns) const { return shape(m(), columns); }

  // How many results N columns of the product give. `gate` names the option that asks for one.
  [[nodiscard]] std::int64_t activated_columns(Activation activation, bool gated,
                                               std::string_view gate) const;
  void activation(Activation activation, bool gated, std::string_view gate) const;
  void extent(std::string_view name, std::string_view what, std::int64_t size) const;

  // Each of these passes an absent tensor.
  void matrices(std::string_view name, const std::optional<Tensor>& tensor,
                const Shape& shape) const;
  // Of an output, whose shape and dtype have been checked.
  void distinct(std::string_view name, const std::optional<Tensor>& tensor) const;
  void per_row(std::string_view name, const std::optional<Tensor>& tensor) const;
  void per_column(std::string_view name, const std::optional<Tensor>& tensor) const;
  // It broadcasts to [..., M, N], and joins the batches.
  void addend(std::string_view name, const std::optional<Tensor>& tensor);

 private:
  Check check_;
  Tensor a_;
  Tensor b_;
  std::string_view b_name_;
  int rank_;
  std::array<std::int64_t, Tensor::kMaxRank + 1> batches_{};  // by axis from the end
};

}  // namespace merganser::matmul
