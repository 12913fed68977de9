#include "gemm/epilogue/fused.cuh"
#include "gemm/hopper/launch.cuh"

namespace merganser::matmul {

// The tiles of each case are those that tiles_for names.
template <>
void multiply<Tier::sm90>(const Product& product, const Fusion& fusion, const Context& context) {
  using namespace hopper;
  if (product.empty()) return;
  Product p = product;
  p.pairs_halves = fusion.pairs_halves();
  p.whole_patches = fusion.gating.has_value();
  if (p.a.dtype == DType::float8_e4m3fn) {
    launch<kFewTiles, LoopFloat8>(p, ForwardEpilogue(p, fusion, Tier::sm90), context);
  } else if (fusion.backward) {
    launch<kBackwardTiles>(p, BackwardEpilogue(p, fusion, Tier::sm90), context);
  } else {
    launch<kAllTiles>(p, ForwardEpilogue(p, fusion, Tier::sm90), context);
  }
}

}  // namespace merganser::matmul
