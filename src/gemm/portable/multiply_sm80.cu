#include "gemm/epilogue/fused.cuh"
#include "gemm/portable/ampere.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm80>(const Product& product, const Fusion& fusion, const Context& context) {
  if (product.empty()) return;
  Product paired = product;
  paired.pairs_halves = fusion.pairs_halves();
  if (fusion.backward) {
    portable::ampere::launch(paired, BackwardEpilogue(paired, fusion, Tier::sm80), context);
  } else {
    portable::ampere::launch(paired, ForwardEpilogue(paired, fusion, Tier::sm80), context);
  }
}

}  // namespace merganser::matmul
