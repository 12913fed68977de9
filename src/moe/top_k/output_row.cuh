#pragma once

#include "device/convert.cuh"
#include "moe/top_k/key.h"
#include "moe/top_k/problem.h"

namespace merganser::topk {

// One row of the results of top_k, written and read as keys.
struct OutputRow {
  View<1> x, values;
  int* indices;
  KeyFormat format;

  __device__ OutputRow(const TopKProblem& p, int row, KeyFormat format = {})
      : x(p.x.row(row)),
        values(p.values.row(row)),
        indices(p.indices.at<int>(row)),
        format(format) {}

  __device__ void store(int slot, Key key) const {
    const int column = format.column(key);
    float value = format.value(key);
    if (value == 0) [[unlikely]]
      value = device::load_float(x, column);  // A key forgets its sign.
    indices[slot] = column;
    device::store_float(value, values, slot);
  }

  [[nodiscard]] __device__ Key load(int slot) const {
    return format.key(to_ordered(device::load_float(values, slot)), indices[slot]);
  }
};

}  // namespace merganser::topk
