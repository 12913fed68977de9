#include "gemm/epilogue/fused.cuh"
#include "gemm/mainloop/sm90/kernel.cuh"

namespace merganser::matmul {

template <>
void multiply<Tier::sm90>(const Product& product, const Fusion& fusion, const Context& context) {
  using namespace sm90;
  if (product.empty()) return;
  const Product p = fusion.arrange(product);
  if (fusion.backward) {
    launch<kBackwardTiles>(p, BackwardEpilogue(p, fusion, Tier::sm90), context);
  } else if (p.a.dtype == DType::float8_e4m3fn) {
    launch<kFewTiles, FormatFloat8>(p, ForwardEpilogue(p, fusion, Tier::sm90), context);
  } else {
    launch<kAllTiles>(p, ForwardEpilogue(p, fusion, Tier::sm90), context);
  }
}

}  // namespace merganser::matmul
