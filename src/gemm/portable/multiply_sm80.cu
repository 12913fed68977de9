#include "gemm/epilogue/fused.cuh"
#include "gemm/portable/ampere.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm80>(const Product& given, const Fusion& fusion, const Context& context) {
  if (given.empty()) return;
  const Product product = portable::paired(given, fusion);
  if (fusion.backward) {
    portable::ampere::launch(product, BackwardEpilogue(product, fusion, Tier::sm80), context);
  } else {
    portable::ampere::launch(product, ForwardEpilogue(product, fusion, Tier::sm80), context);
  }
}

}  // namespace merganser::matmul
