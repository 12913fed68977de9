#include "gemm/epilogue/fused.cuh"
#include "gemm/mainloop/sm120/kernel.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm120>(const Product& given, const Fusion& fusion, const Context& context) {
  if (given.empty()) return;
  const Product product = sm80::paired(given, fusion);
  if (fusion.backward) {
    sm120::launch(product, BackwardEpilogue(product, fusion, Tier::sm120), context);
  } else {
    sm120::launch(product, ForwardEpilogue(product, fusion, Tier::sm120), context);
  }
}

}  // namespace merganser::matmul
