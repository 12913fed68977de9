#pragma once

#include "device/convert.cuh"
#include "routing/select/order.h"
#include "routing/select/problem.h"

namespace merganser::selection {

// One row of the results of top_k, written and read as keys.
struct Winners {
  View<1> x, values;
  int* indices;
  KeyFormat format;

  __device__ Winners(const TopKProblem& p, int row, KeyFormat format = {})
      : x(p.x.row(row)),
        values(p.values.row(row)),
        indices(p.indices.at<int>(row)),
        format(format) {}

  __device__ void store(int place, Key key) const {
    const int column = format.column(key);
    float value = format.value(key);
    if (value == 0) [[unlikely]]
      value = device::load_float(x, column);  // A key forgets its sign.
    indices[place] = column;
    device::store_float(value, values, place);
  }

  [[nodiscard]] __device__ Key load(int place) const {
    return format.key(level_of(device::load_float(values, place)), indices[place]);
  }
};

}  // namespace merganser::selection
