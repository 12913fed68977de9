#include "gemm/common/checker.h"

#include <algorithm>
#include <cstdlib>

#include "gemm/common/options.h"
#include "gemm/common/product.h"

namespace merganser::matmul {
namespace {

// Whether each axis steps past all the finer ones, as in any slice or permutation of dense memory.
bool has_distinct_elements(const Tensor& tensor) {
  const auto step = [&](int axis) { return std::pair(std::abs(stride_along(tensor, axis)), axis); };
  for (int axis = 1; axis <= tensor.rank; ++axis) {
    std::int64_t reach = 0;
    for (int finer = 1; finer <= tensor.rank; ++finer) {
      if (step(finer) < step(axis)) reach += step(finer).first * (size_along(tensor, finer) - 1);
    }
    if (size_along(tensor, axis) > 1 && step(axis).first <= reach) return tensor.numel() == 0;
  }
  return true;
}

}  // namespace

View<3> as_rows(const Check& check, std::string_view name, const std::optional<Tensor>& tensor) {
  View<3> rows;
  if (!tensor) return rows;
  rows.data = tensor->data;
  rows.dtype = tensor->dtype;
  rows.stride[1] = stride_along(*tensor, kLastButOne);
  rows.stride[2] = stride_along(*tensor, kLast);
  rows.stride[0] = check.merged_stride(name, *tensor, tensor->rank - 2);
  return rows;
}

float check_gate_limit(const Check& check, std::optional<double> limit, Activation activation,
                       bool gated, std::string_view gate) {
  constexpr float kLimitOfGptOss = 7;
  if (!limit) return activation == Activation::swiglu_oai ? kLimitOfGptOss : kNoGateLimit;
  check.that(gated, "gate_limit", "expected none without ", gate, ", got ", *limit);
  const auto rounded = static_cast<float>(*limit);
  check.that(rounded > 0, "gate_limit", "expected a positive number, got ", *limit);
  return rounded;
}

ProductChecker::ProductChecker(Check check, const Operand& a, const Operand& b,
                               std::span<const DType> dtypes)
    : check_(check),
      a_(transposed(a.tensor, a.transposed)),
      b_(transposed(b.tensor, !b.transposed)),
      b_name_(b.name),
      rank_(a_.rank) {
  check.dtype(a.name, a_, dtypes);
  check.that(b_.dtype == a_.dtype, b.name, "expected dtype ", a_.dtype, ", as ", a.name,
             " has, got ", b_.dtype);
  if (columns_of(b_) != k()) {
    check.fail(b.name, "expected shape [", b_.rank > 2 ? "..., " : "",
               b.transposed ? "N, K" : "K, N", "] with K = ", k(), ", as ", a.name, " has, got [",
               join(shape_of(b.tensor)), "]");
  }
  extent(a.name, "M", m());
  extent(a.name, "K", k());
  extent(b.name, "N", n());
  batches_.fill(1);
  join_batches(a.name, a_);
  join_batches(b.name, b_);
}

ProductChecker ProductChecker::of_layer(Check check, std::string_view x_name, const Tensor& x,
                                        std::string_view weight_name, const Tensor& weight) {
  if (x.rank == 0) check.rank(x_name, x, 1, "..., K");
  check.rank(weight_name, weight, 2, "N, K");
  return {check, {x_name, x}, {weight_name, weight, true}};
}

void ProductChecker::extent(std::string_view name, std::string_view what, std::int64_t size) const {
  check_.that(size <= Product::kMaxExtent, name, "expected ", what, " to be at most ",
              Product::kMaxExtent, ", got ", size);
}

void ProductChecker::join_batches(std::string_view name, const Tensor& tensor) {
  std::int64_t count = 1;
  for (int axis = kLastButOne + 1; axis <= Tensor::kMaxRank; ++axis) {
    const std::int64_t size = size_along(tensor, axis);
    if (size != 1 && batches_[axis] != 1 && size != batches_[axis]) {
      check_.fail(name, "expected leading axes that broadcast with [",
                  join(shape(0).span().first(rank_ - 2)), "], got shape [", join(shape_of(tensor)),
                  "]");
    }
    extent(name, "the count of batches", size);
    count *= size == 1 ? batches_[axis] : size;
    extent(name, "the count of batches", count);
  }
  for (int axis = kLastButOne + 1; axis <= tensor.rank; ++axis) {
    if (batches_[axis] == 1) batches_[axis] = size_along(tensor, axis);
    rank_ = std::max(rank_, axis);
  }
}

Shape ProductChecker::shape(std::int64_t rows, std::int64_t columns) const {
  Shape result{.rank = rank_};
  for (int axis = 1; axis <= rank_; ++axis)
    result.sizes[rank_ - axis] = axis == kLast         ? columns
                                 : axis == kLastButOne ? rows
                                                       : batches_[axis];
  return result;
}

void ProductChecker::activation(Activation activation, bool gated, std::string_view gate) const {
  const auto number = static_cast<std::size_t>(activation);
  check_.that(number < kEnumNames<Activation>.size(), "activation", "expected an Activation, got ",
              number);
  check_.that(gated || (activation != Activation::swiglu_oai && activation != Activation::situ),
              "activation", "expected one that needs no gate, got '",
              kEnumNames<Activation>[number], "', which needs ", gate);
}

std::int64_t ProductChecker::activated_columns(Activation function, bool gated,
                                               std::string_view gate) const {
  activation(function, gated, gate);
  check_.that(!gated || n() % 2 == 0, b_name_, "expected as many gates as ups, got ", n(),
              " in all");
  return gated ? n() / 2 : n();
}

void ProductChecker::matrices(std::string_view name, const std::optional<Tensor>& tensor,
                              const Shape& shape) const {
  if (!tensor) return;
  check_.shape(name, *tensor, shape.span(), "..., rows, columns");
  check_.dtype(name, *tensor, kFloatTypes);
}

void ProductChecker::distinct(std::string_view name, const std::optional<Tensor>& tensor) const {
  if (tensor && !has_distinct_elements(*tensor)) {
    check_.fail(name, "expected distinct elements, got strides [",
                join(std::span(tensor->strides).first(tensor->rank)), "] for shape [",
                join(shape_of(*tensor)), "]");
  }
}

void ProductChecker::per_row(std::string_view name, const std::optional<Tensor>& tensor) const {
  if (!tensor) return;
  check_.shape(name, *tensor, shape(1).span().first(rank_ - 1), "..., M");
  check_.dtype(name, *tensor, kFloatTypes);
}

void ProductChecker::per_column(std::string_view name, const std::optional<Tensor>& tensor) const {
  check_.operand(name, tensor, {n()}, "N", kFloatTypes);
}

void ProductChecker::addend(std::string_view name, const std::optional<Tensor>& tensor) {
  if (!tensor) return;
  const auto fits = [](std::int64_t size, std::int64_t whole) {
    return size == 1 || size == whole;
  };
  if (!fits(rows_of(*tensor), m()) || !fits(columns_of(*tensor), n())) {
    check_.fail(name, "expected a shape that broadcasts to [..., M, N] = [",
                join(shape(n()).span()), "], got [", join(shape_of(*tensor)), "]");
  }
  check_.dtype(name, *tensor, kFloatTypes);
  join_batches(name, *tensor);
}

}  // namespace merganser::matmul
