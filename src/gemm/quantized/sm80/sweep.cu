// A thread for each Index, and neighbours for neighbouring columns, which are what a pass writes.
#include <algorithm>

#include "device/launch.cuh"
#include "gemm/quantized/sweep.h"

namespace merganser::matmul::quantized {
namespace {

constexpr int kThreads = 128;

template <typename Body>
__global__ void __launch_bounds__(kThreads)
    weight_sweep_kernel(const __grid_constant__ Body body, std::int64_t count, int rows,
                        int columns) {
  const std::int64_t threads = std::int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += threads) {
    const std::int64_t row = i / columns;
    body(Index{row / rows, static_cast<int>(row % rows), static_cast<int>(i % columns)});
  }
}

}  // namespace

void Sweep::launch(const Context& context) const {
  constexpr std::int64_t kMostBlocks = 1 << 20;
  const std::int64_t count = matrices * rows * columns;
  if (count == 0) return;
  const dim3 blocks(std::min(ceil_div<std::int64_t>(count, kThreads), kMostBlocks));
  std::visit(
      [&]<typename Body>(const Body& function) {
        device::launch(weight_sweep_kernel<Body>, {blocks, kThreads}, context, function, count,
                       rows, columns);
      },
      body);
}

}  // namespace merganser::matmul::quantized
