#pragma once

#include "device/launch.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/mainloop/sm80/consumer.cuh"
#include "gemm/mainloop/sm80/producer.cuh"

// The sm80 tier: a block for each tile, with multistage cp.async and mma.sync. Every warp both
// loads and multiplies. A main loop accumulates a tile over all of K, and copies may still be in
// flight when it returns.
namespace merganser::matmul::sm80 {

__device__ inline OperandView view_of_a(const Plan& plan, const WorkTile& work) {
  return {plan.product.a, plan.a, work.batch, work.a, work.k};
}
__device__ inline OperandView view_of_b(const Plan& plan, const WorkTile& work) {
  return {plan.product.b, plan.b, work.batch, work.b, work.k};
}

// For aligned 16-bit operands. The barrier stands in the middle of a stage, so that a warp always
// has a slice in registers to multiply while the next one loads.
template <typename Shape, int kStages>
__device__ __forceinline__ void aligned_mainloop(const Plan& plan, Stage<Shape> (&stages)[kStages],
                                                 WarpTile<Shape>& tile) {
  using S = Stage<Shape>;
  static_assert(WarpMma<Shape>::kSlices == 2);
  AsyncLoader<typename S::A, Shape::kThreads> a(view_of_a(plan, tile.work),
                                                S::tile_k(DType::float16));
  AsyncLoader<typename S::B, Shape::kThreads> b(view_of_b(plan, tile.work),
                                                S::tile_k(DType::float16));
  const auto load_next = [&](S& stage) {
    a.load_next(stage.a);
    b.load_next(stage.b);
    device::cp_async::commit();
  };
  const auto await_next = [] {
    device::cp_async::wait<kStages - 2>();
    __syncthreads();
  };

#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) load_next(stages[i]);
  await_next();

  WarpMma<Shape> warp_mma(plan, tile);
  const unsigned k_tiles = S::k_tiles(DType::float16, tile.work);
  with_16_bit_format(plan, [&](auto format) {
    auto first = warp_mma.load(format, stages[0], 0);
#pragma unroll 1
    for (unsigned k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const auto second = warp_mma.load(format, stages[k_tile % kStages], 1);
      load_next(stages[(k_tile + kStages - 1) % kStages]);
      warp_mma.add(first);
      await_next();
      first = warp_mma.load(format, stages[(k_tile + 1) % kStages], 0);
      warp_mma.add(second);
    }
  });
}

// For any operands. It holds the loaders' code once, and so chooses the format for every K tile.
template <typename Shape, int kStages>
__device__ __forceinline__ void general_mainloop(const Plan& plan, Stage<Shape> (&stages)[kStages],
                                                 WarpTile<Shape>& tile) {
  using S = Stage<Shape>;
  const DType dtype = plan.product.a.dtype;
  Loader<typename S::A, Shape::kThreads> a(view_of_a(plan, tile.work), S::tile_k(dtype));
  Loader<typename S::B, Shape::kThreads> b(view_of_b(plan, tile.work), S::tile_k(dtype));
  WarpMma<Shape> warp_mma(plan, tile);
  const int k_tiles = S::k_tiles(dtype, tile.work);
  const bool has_patches = tile.patches() > 0;

  int oldest = 0;
#pragma unroll 1
  for (int k_tile = 1 - kStages; k_tile < k_tiles; ++k_tile) {
    device::cp_async::wait<kStages - 2>();
    __syncthreads();
    if (const int ahead = k_tile + kStages - 1; ahead < k_tiles) {
      a.load(ahead, stages[oldest].a);
      b.load(ahead, stages[oldest].b);
    }
    device::cp_async::commit();
    oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    if (k_tile >= 0 && has_patches)
      with_format(plan, [&](auto format) { warp_mma.add(format, stages[oldest], k_tile); });
  }
}

inline constexpr int kStagingBuffers = 4;

template <typename Shape>
struct SharedStorage {
  union {
    Stage<Shape> stages[std::is_same_v<Shape, Medium> ? 3 : 4];
    StagingBuffer staging[Shape::kWarps][kStagingBuffers];
  };
  WorkTile work;  // here it takes no registers from the main loop
};

// By the whole block, once.
template <typename Shape, typename Epilogue>
__device__ __forceinline__ void run_tile(const Plan& plan, const WorkTile& work,
                                         const Epilogue& epilogue) {
  auto& storage = device::shared_storage<SharedStorage<Shape>>();
  if (threadIdx.x == 0) storage.work = work;
  __syncthreads();
  const int warp = device::warp_index();
  WarpTile<Shape> tile(storage.work, plan.product.pairs_halves, warp);
  tile.prefetch(epilogue);
  if constexpr (std::is_same_v<Shape, Large>) {
    aligned_mainloop(plan, storage.stages, tile);
  } else {
    general_mainloop(plan, storage.stages, tile);
  }
  // The staging buffers take the stages' place.
  device::cp_async::wait_all();
  __syncthreads();
  tile.finish(epilogue, StripIo<Tier::sm80, kStagingBuffers>(storage.staging[warp]));
}

template <typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    gemm_sm80_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Epilogue epilogue) {
  run_tile<Shape>(plan, plan.scheduler.work(plan.product, blockIdx.x), epilogue);
}

template <typename Shape, typename Epilogue>
void launch_tiles(const Plan& plan, const Epilogue& epilogue, const Context& context) {
  static_assert(sizeof(SharedStorage<Shape>) <= kMaxSharedBytes);
  device::launch(gemm_sm80_kernel<Shape, Epilogue>,
                 {plan.scheduler.size(), Shape::kThreads, sizeof(SharedStorage<Shape>)}, context,
                 plan, epilogue);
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

}  // namespace merganser::matmul::sm80
