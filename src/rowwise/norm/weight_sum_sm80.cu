// The second kernel of a norm's backward pass: adds the groups' sums in a fixed order.
#include <algorithm>
#include <bit>

#include "device/convert.cuh"
#include "device/launch.cuh"
#include "rowwise/norm/groups.h"

namespace merganser::rowwise {
namespace {

constexpr int kMaxThreads = 1024;

// Threads along x take columns, and those along y take every n-th group.
__global__ void __launch_bounds__(kMaxThreads)
    norm_weight_sum_kernel(const Rows partials, int groups, const Rows gradient, int rows,
                           int columns) {
  __shared__ float sums[kMaxThreads];
  const unsigned head = blockIdx.x % rows;
  const unsigned column = blockIdx.x / rows * blockDim.x + threadIdx.x;

  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (std::int64_t group = head + std::int64_t{threadIdx.y} * rows; group < groups;
         group += std::int64_t{blockDim.y} * rows) {
      sum += partials.at<float>(group)[column];
    }
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;

#pragma unroll 8
  for (unsigned slice = 1; slice < blockDim.y; ++slice)
    sum += sums[slice * blockDim.x + threadIdx.x];
  device::store_float(sum, gradient, 0, head, column);
}

}  // namespace

void launch_weight_sum(const Rows& partials, int groups, const Rows& gradient, int rows,
                       int columns, const Context& context) {
  if (rows == 0 || columns == 0) return;
  constexpr unsigned kLoadsAtOnce = 8;
  const unsigned slices =
      std::min<unsigned>(std::bit_ceil(groups / rows / kLoadsAtOnce), kWarpSize);
  const unsigned width = std::max<unsigned>(kSmallBlockThreads / slices, kWarpSize);
  device::launch(
      norm_weight_sum_kernel,
      {.blocks = dim3(rows * ceil_div<unsigned>(columns, width)), .threads = dim3(width, slices)},
      context, partials, groups, gradient, rows, columns);
}

}  // namespace merganser::rowwise
