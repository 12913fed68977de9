#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "rowwise/common/rows.h"

// The CPU tier's skeleton. It keeps a row in float64, so that long sums need no care.
namespace merganser::rowwise {

using Row = std::vector<double>;

inline double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// An absent operand reads as `absent`.
inline void load_row(Row& row, const Rows& rows, RowIndex at, double absent = 0) {
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = rows ? cpu::load(rows, at.outer, at.head, i) : absent;
  }
}

inline void store_row(const Row& row, const Rows& rows, RowIndex at) {
  for (std::size_t i = 0; rows && i < row.size(); ++i) {
    cpu::store(static_cast<float>(row[i]), rows, at.outer, at.head, i);
  }
}

// The rows in fixed batches, so that sums over a batch do not depend on the number of threads.
inline constexpr int kCpuBatches = 16;

// Calls body(batch, first row, end row) for each batch.
template <typename Body>
void for_each_batch(RowShape shape, Body body) {
  const auto boundary = [&](std::int64_t batch) {
    return static_cast<int>(batch * shape.rows / kCpuBatches);
  };
  parallel_for(kCpuBatches, 20.0 * shape.rows * shape.columns, [&](std::int64_t batch) {
    if (boundary(batch) < boundary(batch + 1)) body(batch, boundary(batch), boundary(batch + 1));
  });
}

}  // namespace merganser::rowwise
