#include "gemm/epilogue/fused.cuh"
#include "gemm/portable/geforce.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm120>(const Product& product, const Fusion& fusion, const Context& context) {
  if (product.empty()) return;
  Product paired = product;
  paired.pairs_halves = fusion.pairs_halves();
  if (fusion.backward) {
    portable::geforce::launch(paired, BackwardEpilogue(paired, fusion, Tier::sm120), context);
  } else {
    portable::geforce::launch(paired, ForwardEpilogue(paired, fusion, Tier::sm120), context);
  }
}

}  // namespace merganser::matmul
