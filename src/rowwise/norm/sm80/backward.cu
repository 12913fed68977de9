#include <algorithm>
#include <bit>

#include "device/convert.cuh"
#include "device/launch.cuh"
#include "rowwise/norm/backward.cuh"

namespace merganser::rowwise {
namespace {

constexpr int kMaxThreads = 1024;

// Adds the partial sums in a fixed order. Threads along x take columns, and those along y take
// every n-th split.
__global__ void __launch_bounds__(kMaxThreads)
    norm_weight_sum_kernel(const Rows partials, int splits, const Rows gradient, int rows,
                           int columns) {
  __shared__ float sums[kMaxThreads];
  const unsigned head = blockIdx.x % rows;
  const unsigned column = blockIdx.x / rows * blockDim.x + threadIdx.x;

  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (std::int64_t split = head + std::int64_t{threadIdx.y} * rows; split < splits;
         split += std::int64_t{blockDim.y} * rows) {
      sum += partials.at<float>(split)[column];
    }
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;

#pragma unroll 8
  for (unsigned y = 1; y < blockDim.y; ++y) sum += sums[y * blockDim.x + threadIdx.x];
  device::store_float(sum, gradient, 0, head, column);
}

}  // namespace

void launch_weight_sum(const Rows& partials, int splits, const Rows& gradient, int rows,
                       int columns, const Context& context) {
  if (rows == 0 || columns == 0) return;
  constexpr unsigned kLoadsInFlight = 8;
  const unsigned height =
      std::min<unsigned>(std::bit_ceil(splits / rows / kLoadsInFlight), kWarpSize);
  const unsigned width = std::max<unsigned>(kSmallBlockThreads / height, kWarpSize);
  device::launch(
      norm_weight_sum_kernel,
      {.blocks = dim3(rows * ceil_div<unsigned>(columns, width)), .threads = dim3(width, height)},
      context, partials, splits, gradient, rows, columns);
}

template void launch_rows<Tier::sm80>(const NormBackwardProblem&, const RowConfig&, const Context&);

}  // namespace merganser::rowwise
