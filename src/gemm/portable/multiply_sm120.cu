#include "gemm/epilogue/fused.cuh"
#include "gemm/portable/geforce.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm120>(const Product& given, const Fusion& fusion, const Context& context) {
  if (given.empty()) return;
  const Product product = portable::paired(given, fusion);
  if (fusion.backward) {
    portable::geforce::launch(product, BackwardEpilogue(product, fusion, Tier::sm120), context);
  } else {
    portable::geforce::launch(product, ForwardEpilogue(product, fusion, Tier::sm120), context);
  }
}

}  // namespace merganser::matmul
