#pragma once

#include "gemm/portable/loaders.cuh"
#include "gemm/portable/warp_product.cuh"

// The sm80 tier's main loops, in which every warp both loads and multiplies. Each adds a tile's
// whole depth to its sums. Copies may still be on their way when it returns.
namespace merganser::matmul::portable::ampere {

__device__ inline Window window_of_a(const Plan& plan, const Work& work) {
  return {plan.product.a, plan.a, work.batch, work.a, work.depth};
}
__device__ inline Window window_of_b(const Plan& plan, const Work& work) {
  return {plan.product.b, plan.b, work.batch, work.b, work.depth};
}

// For aligned 16-bit operands. The barrier stands in the middle of a stage, so that a warp always
// has a slice in registers to multiply while the next one loads.
template <typename Shape, int kStages>
__device__ __forceinline__ void aligned_loop(const Plan& plan, Stage<Shape> (&stages)[kStages],
                                             WarpTile<Shape>& tile) {
  using S = Stage<Shape>;
  static_assert(WarpProduct<Shape>::kSlices == 2);
  Copier<typename S::A, Shape::kThreads> a(window_of_a(plan, tile.work), S::depth(DType::float16));
  Copier<typename S::B, Shape::kThreads> b(window_of_b(plan, tile.work), S::depth(DType::float16));
  const auto copy_next = [&](S& stage) {
    a.copy_next(stage.a);
    b.copy_next(stage.b);
    device::async_copy::commit();
  };
  const auto await_next = [] {
    device::async_copy::wait<kStages - 2>();
    __syncthreads();
  };

#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) copy_next(stages[i]);
  await_next();

  WarpProduct<Shape> product(plan, tile);
  const unsigned steps = S::steps(DType::float16, tile.work);
  with_16_bit_format(plan, [&](auto format) {
    auto first = product.load(format, stages[0], 0);
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      const auto second = product.load(format, stages[step % kStages], 1);
      copy_next(stages[(step + kStages - 1) % kStages]);
      product.add(first);
      await_next();
      first = product.load(format, stages[(step + 1) % kStages], 0);
      product.add(second);
    }
  });
}

// For any operands. It holds the loaders' code once, and so chooses the format at every step.
template <typename Shape, int kStages>
__device__ __forceinline__ void general_loop(const Plan& plan, Stage<Shape> (&stages)[kStages],
                                             WarpTile<Shape>& tile) {
  using S = Stage<Shape>;
  const DType dtype = plan.product.a.dtype;
  Loader<typename S::A, Shape::kThreads> a(window_of_a(plan, tile.work), S::depth(dtype));
  Loader<typename S::B, Shape::kThreads> b(window_of_b(plan, tile.work), S::depth(dtype));
  WarpProduct<Shape> product(plan, tile);
  const int steps = S::steps(dtype, tile.work);
  const bool has_sums = tile.patches() > 0;

  int oldest = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    device::async_copy::wait<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      a.load(ahead, stages[oldest].a);
      b.load(ahead, stages[oldest].b);
    }
    device::async_copy::commit();
    oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    if (step >= 0 && has_sums)
      with_format(plan, [&](auto format) { product.add(format, stages[oldest], step); });
  }
}

}  // namespace merganser::matmul::portable::ampere
