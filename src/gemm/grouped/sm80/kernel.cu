#include "gemm/grouped/sm80/kernel.cuh"

namespace merganser::matmul::grouped {

template <>
void multiply<Tier::sm80>(const GroupedProduct& grouped, const Fusion& fusion,
                          const Context& context) {
  using namespace sm80;
  if (is_empty(grouped)) return;
  const GroupedPlan plan = make_plan(grouped, fusion, device_info(context.device).multiprocessors);
  const PlainWeights weights;
  switch (plan.dense.size) {
    case TileSize::large: return launch_tiles<Large>(plan, weights, grouped, fusion, context);
    case TileSize::medium: return launch_tiles<Medium>(plan, weights, grouped, fusion, context);
    case TileSize::small: return launch_tiles<Small>(plan, weights, grouped, fusion, context);
  }
}

}  // namespace merganser::matmul::grouped
