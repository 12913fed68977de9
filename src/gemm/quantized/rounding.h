#pragma once

#include "gemm/common/product.h"

namespace merganser::matmul::quantized {

// Rounds the rows of a product to float8, as quantize_fp8 does, and gathers them as it goes.
struct RowRounding {
  int rows;
  int columns;  // a multiple of 32
  View<2> in;
  View<1> indices{};  // as in a GroupedProduct
  int source_rows;
  // Of the dtype of `in`. On Hopper it may be of float8, and each 32 columns are then in the order
  // in which the nibbles of int4 codes come apart.
  View<2> values;
  View<1> scales;

  // The row of `in`, or -1 for zeros.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source_of(int row) const {
    const std::int64_t source = indices ? load_index(indices, row) : row;
    return source >= 0 && source < source_rows ? source : -1;
  }

  void run_on_cpu() const;
  // It needs rows of 16-bit numbers that are aligned to 16 bytes.
  void launch(const Context& context) const;
};

}  // namespace merganser::matmul::quantized
