#include <algorithm>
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

// Where each group starts, and then where the last one ends.
std::vector<int> boundaries(const Groups& groups) {
  std::vector<int> starts{0};
  for (int group = 0; group < groups.count; ++group) {
    const std::int64_t size =
        std::clamp<std::int64_t>(load_index(groups.sizes, group), 0, groups.rows - starts.back());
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

void clear_rows_from(int first, const matmul::Product& p, const Fusion& f) {
  const auto clear = [&](const Matrix& matrix, std::int64_t columns) {
    for (int row = first; matrix && row < p.m; ++row) {
      for (std::int64_t column = 0; column < columns; ++column)
        cpu::store(0, matrix, 0, 0, row, column);
    }
  };
  clear(f.out, f.gating ? p.n / 2 : p.n);
  clear(f.pre_activation, p.n);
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
  if (by_rows && grouped.clears_spare_rows) clear_rows_from(starts.back(), whole, fusion);
}

template <>
void sum<Tier::cpu>(const GroupSums& sums, const Context& /*context*/) {
  const std::vector<int> starts = boundaries(sums.groups);
  parallel_for(sums.groups.count, 4.0 * starts.back() * sums.columns, [&](std::int64_t group) {
    std::vector<double> totals(sums.columns);
    for (int row = starts[group]; row < starts[group + 1]; ++row) {
      for (int i = 0; i < sums.columns; ++i) totals[i] += cpu::load(sums.in, row, i);
    }
    for (int i = 0; i < sums.columns; ++i)
      cpu::store(static_cast<float>(totals[i]), sums.out, group, i);
  });
}

}  // namespace merganser::experts
