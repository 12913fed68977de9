#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "experts/grouped.h"
#include "routing/rows/problem.h"

// A dense product for each group.
namespace merganser::experts {
namespace {

using matmul::Fusion;
using matmul::kColumnAxis;
using matmul::kRowAxis;
using matmul::Matrix;

// Where each group starts, and then where the last one ends. Bad sizes give none.
std::vector<int> boundaries(const Groups& groups) {
  std::vector<int> starts{0};
  for (int group = 0; group < groups.count; ++group) {
    const std::int64_t size = load_index(groups.sizes, group);
    if (size < 0 || size > groups.rows - starts.back()) return {};
    starts.push_back(starts.back() + static_cast<int>(size));
  }
  return starts;
}

void advance(Matrix& matrix, int axis, int steps) {
  if (!matrix) return;
  matrix.data =
      static_cast<std::byte*>(matrix.data) + matrix.stride[axis] * steps * size_of(matrix.dtype);
}

// An operand with its first `used` places along the cut gathered into `storage`.
Matrix gathered(const GroupedProduct& grouped, const Matrix& source, int width, int used,
                std::vector<std::byte>& storage, const Context& context) {
  const bool by_rows = grouped.cut == GroupedProduct::Cut::rows;
  const int along = by_rows ? kRowAxis : kColumnAxis;
  const int across = by_rows ? kColumnAxis : kRowAxis;
  const auto as_rows = [&](const Matrix& matrix) {
    View<2> rows;
    rows.data = matrix.data;
    rows.dtype = matrix.dtype;
    rows.stride[0] = matrix.stride[along];
    rows.stride[1] = matrix.stride[across];
    return rows;
  };

  Matrix copy = source;
  storage.resize(static_cast<std::size_t>(used) * width * size_of(copy.dtype));
  copy.data = storage.data();
  copy.stride[along] = width;
  copy.stride[across] = 1;
  routing::run_on_cpu(routing::GatherProblem{.slots = used,
                                             .rows = grouped.source_rows,
                                             .columns = width,
                                             .x = as_rows(source),
                                             .indices = grouped.row_indices,
                                             .out = as_rows(copy)},
                      context);
  return copy;
}

// The outputs' rows from `first` up to `end`, which with Cut::depth are those of one group.
void fill_rows(float value, int group, int first, int end, const matmul::Product& p,
               const Fusion& f) {
  const auto fill = [&](const Matrix& matrix, std::int64_t columns) {
    for (int row = first; matrix && row < end; ++row) {
      for (std::int64_t column = 0; column < columns; ++column)
        cpu::store(value, matrix, 0, group, row, column);
    }
  };
  fill(f.out, f.gating ? p.n / 2 : p.n);
  fill(f.pre_activation, p.n);
}

}  // namespace

template <>
Refusal refusal<Tier::cpu>(const GroupedProduct& grouped, const Fusion& /*fusion*/) {
  if (grouped.product.tiling.rows != 0) return "takes no tiling";
  return {};
}

template <>
void multiply<Tier::cpu>(const GroupedProduct& grouped, const Fusion& fusion,
                         const Context& context) {
  const bool by_rows = grouped.cut == GroupedProduct::Cut::rows;
  const std::vector<int> starts = boundaries(grouped.groups);
  if (starts.empty()) {
    for (int group = 0; group < (by_rows ? 1 : grouped.groups.count); ++group)
      fill_rows(NAN, group, 0, grouped.product.m, grouped.product, fusion);
    return;
  }
  std::vector<std::byte> storage;
  std::vector<std::byte> scale_storage;
  matmul::Product whole = grouped.product;
  const auto gather = [&](Matrix& operand, int width, std::vector<std::byte>& into) {
    operand = gathered(grouped, operand, width, starts.back(), into, context);
  };
  if (grouped.gathers_b) {
    gather(whole.b, whole.n, storage);
  } else if (grouped.row_indices) {
    gather(whole.a, by_rows ? whole.k : whole.m, storage);
    if (whole.a_block_scale)
      gather(whole.a_block_scale, ceil_div(whole.k, matmul::kScaleBlock), scale_storage);
  }

  for (int group = 0; group < grouped.groups.count; ++group) {
    const int first = starts[group];
    matmul::Product p = whole;
    Fusion f = fusion;
    (by_rows ? p.m : p.k) = starts[group + 1] - first;
    if (by_rows) {
      for (Matrix* rows : {&p.a, &p.a_block_scale, &f.out, &f.pre_activation})
        advance(*rows, kRowAxis, first);
      for (Matrix* own : {&p.b, &p.b_block_scale, &f.affine.bias}) advance(*own, kGroupAxis, group);
    } else {
      for (Matrix* operand : {&p.a, &p.b}) advance(*operand, kColumnAxis, first);
      advance(f.out, kGroupAxis, group);
    }
    matmul::multiply<Tier::cpu>(p, f, context);
  }
  if (by_rows && grouped.clears_spare_rows) fill_rows(0, 0, starts.back(), whole.m, whole, fusion);
}

template <>
void mark_bad_rows<Tier::cpu>(const GroupedProduct& grouped, const View<1>& indices,
                              const Fusion& fusion, const Context& /*context*/) {
  const matmul::Product& p = grouped.product;
  const std::vector<int> starts = boundaries(grouped.groups);
  for (int group = 0; group + 1 < std::ssize(starts); ++group) {
    for (int row = starts[group]; row < starts[group + 1]; ++row) {
      if (load_index(indices, row) < grouped.source_rows) continue;
      if (grouped.cut == GroupedProduct::Cut::depth) {
        fill_rows(NAN, group, 0, p.m, p, fusion);
        break;
      }
      fill_rows(NAN, 0, row, row + 1, p, fusion);
    }
  }
}

template <>
void sum<Tier::cpu>(const GroupSums& sums, const Context& /*context*/) {
  const std::vector<int> starts = boundaries(sums.groups);
  parallel_for(sums.groups.count, 4.0 * sums.groups.rows * sums.columns, [&](std::int64_t group) {
    std::vector<double> totals(sums.columns, starts.empty() ? NAN : 0);
    const int end = starts.empty() ? 0 : starts[group + 1];
    for (int row = starts.empty() ? 0 : starts[group]; row < end; ++row) {
      for (int i = 0; i < sums.columns; ++i) totals[i] += cpu::load(sums.in, row, i);
    }
    for (int i = 0; i < sums.columns; ++i)
      cpu::store(static_cast<float>(totals[i]), sums.out, group, i);
  });
}

}  // namespace merganser::experts
