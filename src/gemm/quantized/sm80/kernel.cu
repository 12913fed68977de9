#include "gemm/grouped/sm80/kernel.cuh"
#include "gemm/quantized/sm80/config.h"
#include "gemm/quantized/sm80/producer.cuh"

namespace merganser::matmul::quantized {

template <>
void multiply<Tier::sm80>(const QuantizedProduct& product, const Fusion& fusion,
                          const Context& context) {
  using namespace grouped::sm80;
  const grouped::GroupedProduct decoded = sm80::as_decoded(product);
  if (is_empty(decoded)) return;
  const GroupedPlan plan = make_plan(decoded, fusion, device_info(context.device).multiprocessors);
  const sm80::DecodedWeights weights{product.weight, Divisor(product.weight.group_size)};
  if (plan.dense.size == TileSize::small) {
    launch_tiles<Small>(plan, weights, decoded, fusion, context);
  } else {
    launch_tiles<Medium>(plan, weights, decoded, fusion, context);
  }
}

}  // namespace merganser::matmul::quantized
