#include "gemm/grouped/cpu.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <vector>

#include "core/parallel.h"
#include "core/row_index.h"
#include "core/scalar.h"

// A dense product for each group.
namespace merganser::matmul::grouped {
namespace {

// Where each group starts, and then where the last one ends. Bad sizes give none.
std::vector<int> boundaries(const Groups& groups) {
  std::vector<int> starts{0};
  for (int group = 0; group < groups.count; ++group) {
    const std::int64_t size = groups.size(group);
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

// An operand with the first `used` entries of its ragged axis gathered into an empty `storage`.
Matrix gathered(const GroupedProduct& grouped, const Matrix& source, int width, int used,
                std::vector<std::byte>& storage) {
  const int along = grouped.ragged_k ? kColumnAxis : kRowAxis;
  const int across = grouped.ragged_k ? kRowAxis : kColumnAxis;
  const std::int64_t size = size_of(source.dtype);
  storage.resize(size * used * width);
  parallel_for(used, 1.0 * used * width, [&](std::int64_t row) {
    const int from = index_below(grouped.source_rows, grouped.row_indices, static_cast<int>(row));
    for (int i = 0; from >= 0 && i < width; ++i) {
      const std::int64_t offset = from * source.stride[along] + i * source.stride[across];
      std::memcpy(&storage[(row * width + i) * size],
                  static_cast<const std::byte*>(source.data) + offset * size, size);
    }
  });
  Matrix copy = source;
  copy.data = storage.data();
  copy.stride[along] = width;
  copy.stride[across] = 1;
  return copy;
}

// The outputs' rows from `first` up to `end`, which with ragged K are those of one group.
void fill_rows(float value, int group, int first, int end, const Product& p, const Fusion& f) {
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
  multiply_each(grouped, fusion, [&](int /*group*/, const Product& p, const Fusion& f) {
    matmul::multiply<Tier::cpu>(p, f, context);
  });
}

void multiply_each(const GroupedProduct& grouped, const Fusion& fusion,
                   const std::function<void(int group, const Product&, const Fusion&)>& multiply) {
  const bool ragged_m = !grouped.ragged_k;
  const std::vector<int> starts = boundaries(grouped.groups);
  if (starts.empty()) {
    for (int group = 0; group < (ragged_m ? 1 : grouped.groups.count); ++group)
      fill_rows(NAN, group, 0, grouped.product.m, grouped.product, fusion);
    return;
  }
  std::vector<std::byte> storage;
  std::vector<std::byte> scale_storage;
  Product whole = grouped.product;
  const auto gather = [&](Matrix& operand, int width, std::vector<std::byte>& into) {
    operand = gathered(grouped, operand, width, starts.back(), into);
  };
  if (grouped.gathers_b) {
    gather(whole.b, whole.n, storage);
  } else if (grouped.row_indices) {
    gather(whole.a, ragged_m ? whole.k : whole.m, storage);
    if (whole.a_block_scale)
      gather(whole.a_block_scale, ceil_div(whole.k, kScaleBlock), scale_storage);
  }

  for (int group = 0; group < grouped.groups.count; ++group) {
    const int first = starts[group];
    Product p = whole;
    Fusion f = fusion;
    (ragged_m ? p.m : p.k) = starts[group + 1] - first;
    if (ragged_m) {
      for (Matrix* rows : {&p.a, &p.a_block_scale, &f.affine.row_scale, &f.out, &f.pre_activation})
        advance(*rows, kRowAxis, first);
      for (Matrix* own : {&p.b, &p.b_block_scale, &f.affine.bias, &f.affine.column_scale})
        advance(*own, kGroupAxis, group);
    } else {
      for (Matrix* operand : {&p.a, &p.b}) advance(*operand, kColumnAxis, first);
      advance(f.out, kGroupAxis, group);
    }
    multiply(group, p, f);
  }
  if (ragged_m && grouped.clears_tail_rows) fill_rows(0, 0, starts.back(), whole.m, whole, fusion);
}

template <>
void mark_bad_rows<Tier::cpu>(const GroupedProduct& grouped, const View<1>& indices,
                              const Fusion& fusion, const Context& /*context*/) {
  const Product& p = grouped.product;
  const std::vector<int> starts = boundaries(grouped.groups);
  for (int group = 0; group + 1 < std::ssize(starts); ++group) {
    for (int row = starts[group]; row < starts[group + 1]; ++row) {
      if (load_index(indices, row) < grouped.source_rows) continue;
      if (grouped.ragged_k) {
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

}  // namespace merganser::matmul::grouped
