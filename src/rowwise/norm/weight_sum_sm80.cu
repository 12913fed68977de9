// The second kernel of a norm's backward pass: adds the teams' sums in a fixed order.
#include "rowwise/norm/backward.cuh"

namespace merganser::rowwise {
namespace {

constexpr int kColumns = 32;
constexpr int kGroups = 32;  // of teams, summed side by side

__global__ void __launch_bounds__(kColumns* kGroups)
    norm_weight_sum_kernel(const Rows partials, int teams, const Rows gradient, int rows,
                           int columns) {
  __shared__ float sums[kGroups][kColumns + 1];
  const int head = static_cast<int>(blockIdx.x % rows);
  const int first_column = static_cast<int>(blockIdx.x / rows) * kColumns;
  const int lane = lane_index();
  const int group = warp_index();

  float sum = 0;
  if (first_column + lane < columns) {
#pragma unroll 8
    for (std::int64_t team = head + std::int64_t{group} * rows; team < teams;
         team += std::int64_t{kGroups} * rows) {
      sum += partials.at<float>(team)[first_column + lane];
    }
  }
  sums[group][lane] = sum;
  __syncthreads();

  // Now a warp for each column.
  sum = sums[lane][group];
  for (int distance = 1; distance < kGroups; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (lane == 0 && first_column + group < columns) {
    dispatch_float(gradient.dtype, [&]<typename T>(std::type_identity<T>) {
      *gradient.at<T>(0, head, first_column + group) = T(sum);
    });
  }
}

}  // namespace

void launch_weight_sum(const Rows& partials, int teams, const Rows& gradient, int rows, int columns,
                       const Context& context) {
  if (rows == 0 || columns == 0) return;
  launch(norm_weight_sum_kernel,
         {.blocks = dim3(rows * ceil_div(columns, kColumns)), .threads = kColumns * kGroups},
         context, partials, teams, gradient, rows, columns);
}

}  // namespace merganser::rowwise
