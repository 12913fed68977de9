#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "merganser/gemm.h"

namespace merganser::matmul {

// The two columns that one column of a gated result comes from.
struct GatedColumns {
  std::int64_t gate;
  std::int64_t up;
};

// `columns` counts those of the result.
MERGANSER_HOST_DEVICE constexpr GatedColumns gated_columns(GateLayout layout, std::int64_t column,
                                                           std::int64_t columns) {
  if (layout == GateLayout::interleaved) return {2 * column, 2 * column + 1};
  return {column, columns + column};
}

}  // namespace merganser::matmul
