#include "gemm/epilogue/fused.cuh"
#include "gemm/mainloop/sm80/kernel.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm80>(const Product& given, const Fusion& fusion, const Context& context) {
  if (given.empty()) return;
  const Product product = sm80::paired(given, fusion);
  if (fusion.backward) {
    sm80::launch(product, BackwardEpilogue(product, fusion, Tier::sm80), context);
  } else {
    sm80::launch(product, ForwardEpilogue(product, fusion, Tier::sm80), context);
  }
}

}  // namespace merganser::matmul
