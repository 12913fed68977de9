#pragma once

#include "gemm/quantized/problem.h"

namespace merganser::matmul::quantized::sm80 {

// The product, with a b that has no memory and the layout that the decoded weights get.
grouped::GroupedProduct as_decoded(const QuantizedProduct& product);

}  // namespace merganser::matmul::quantized::sm80
