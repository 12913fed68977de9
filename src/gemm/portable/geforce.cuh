#pragma once

#include "device/launch.cuh"
#include "gemm/portable/geforce_roles.cuh"

// The sm120 tier: persistent blocks, with TMA and mma.sync.
namespace merganser::matmul::portable::geforce {

template <typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads + kWarpSize, 1)
    gemm_geforce_kernel(const __grid_constant__ Plan plan,
                        const __grid_constant__ Sources<Shape> sources,
                        const __grid_constant__ Epilogue epilogue) {
  auto& ring = device::shared_storage<Ring<Shape>>();
  if (threadIdx.x == 0) ring.init();
  __syncthreads();

  typename Ring<Shape>::Cursor turn(ring.turns);
  const auto for_each_tile = [&](auto role) {
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < plan.order.size(); index += gridDim.x)
      role(plan.order.work(plan.product, index));
  };
  if (const int warp = device::warp_index(); warp < Shape::kWarps) {
    for_each_tile([&](const Work& work) { consume<Shape>(plan, work, epilogue, warp, turn); });
  } else if (device::elect_one()) {
    for_each_tile([&](const Work& work) { produce(sources, plan.product.a.dtype, work, turn); });
  }
}

template <typename Shape, typename Epilogue>
void launch_tiles(const Plan& plan, const Epilogue& epilogue, const Context& context) {
  const unsigned blocks =
      std::min<unsigned>(plan.order.size(), device_info(context.device).multiprocessors);
  device::launch(gemm_geforce_kernel<Shape, Epilogue>,
                 {blocks, Shape::kThreads + kWarpSize, sizeof(Ring<Shape>)}, context, plan,
                 Sources<Shape>(plan), epilogue);
}

template <typename Epilogue>
void launch(const Product& product, const Epilogue& epilogue, const Context& context) {
  if (product.empty()) return;
  const Plan plan = make_plan(product, Tier::sm120, device_info(context.device).multiprocessors);
  if (plan.size == TileSize::small) return launch_tiles<Small>(plan, epilogue, context);
  launch_tiles<Medium>(plan, epilogue, context);
}

}  // namespace merganser::matmul::portable::geforce
