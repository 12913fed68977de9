#include "gemm/quantized/sm80/config.h"

#include "gemm/grouped/sm80/config.h"

namespace merganser::matmul::quantized {

grouped::GroupedProduct sm80::as_decoded(const QuantizedProduct& product) {
  grouped::GroupedProduct decoded = product.grouped;
  Matrix& b = decoded.product.b;
  b = {};
  b.dtype = decoded.product.a.dtype;
  b.stride[product.transposed ? kRowAxis : kColumnAxis] = 1;
  return decoded;
}

template <>
Refusal refusal<Tier::sm80>(const QuantizedProduct& product, const Fusion& fusion) {
  if (product.grouped.product.tiling.columns == matmul::sm80::Large::kColumns)
    return "has only the tiles 128x128, 64x64 for a quantised weight";
  return grouped::refusal<Tier::sm80>(sm80::as_decoded(product), fusion);
}

}  // namespace merganser::matmul::quantized
