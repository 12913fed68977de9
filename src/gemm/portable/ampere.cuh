#pragma once

#include "device/launch.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/portable/ampere_loops.cuh"

// The sm80 tier: a block for each tile, with cp.async and mma.sync.
namespace merganser::matmul::portable::ampere {

inline constexpr int kSlots = 4;

template <typename Shape>
struct Storage {
  union {
    Stage<Shape> stages[std::is_same_v<Shape, Medium> ? 3 : 4];
    Slot slots[Shape::kWarps][kSlots];
  };
  Work work;  // here it takes no registers from the main loop
};

// By the whole block, once.
template <typename Shape, typename Epilogue>
__device__ __forceinline__ void run_tile(const Plan& plan, const Work& work,
                                         const Epilogue& epilogue) {
  auto& storage = device::shared_storage<Storage<Shape>>();
  if (threadIdx.x == 0) storage.work = work;
  __syncthreads();
  const int warp = device::warp_index();
  WarpTile<Shape> tile(storage.work, plan.product.pairs_halves, warp);
  tile.prefetch(epilogue);
  if constexpr (std::is_same_v<Shape, Large>) {
    aligned_loop(plan, storage.stages, tile);
  } else {
    general_loop(plan, storage.stages, tile);
  }
  // The slots take the stages' place.
  device::async_copy::wait_all();
  __syncthreads();
  tile.finish(epilogue, StripIo<Tier::sm80, kSlots>(storage.slots[warp]));
}

template <typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    gemm_ampere_kernel(const __grid_constant__ Plan plan,
                       const __grid_constant__ Epilogue epilogue) {
  run_tile<Shape>(plan, plan.order.work(plan.product, blockIdx.x), epilogue);
}

template <typename Shape, typename Epilogue>
void launch_tiles(const Plan& plan, const Epilogue& epilogue, const Context& context) {
  static_assert(sizeof(Storage<Shape>) <= kMaxSharedBytes);
  device::launch(gemm_ampere_kernel<Shape, Epilogue>,
                 {plan.order.size(), Shape::kThreads, sizeof(Storage<Shape>)}, context, plan,
                 epilogue);
}

// The epilogue's Destinations must be made for Tier::sm80.
template <typename Epilogue>
void launch(const Product& product, const Epilogue& epilogue, const Context& context) {
  if (product.empty()) return;
  const Plan plan = make_plan(product, Tier::sm80, device_info(context.device).multiprocessors);
  switch (plan.size) {
    case TileSize::large: return launch_tiles<Large>(plan, epilogue, context);
    case TileSize::medium: return launch_tiles<Medium>(plan, epilogue, context);
    case TileSize::small: return launch_tiles<Small>(plan, epilogue, context);
  }
}

}  // namespace merganser::matmul::portable::ampere
