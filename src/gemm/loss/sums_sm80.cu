// Sums and maxima over all tokens. Beside the products these are tiny, so each is a single block.
#include <cfloat>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "gemm/loss/patches.cuh"

namespace merganser::matmul::loss {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;
constexpr device::LaunchShape kOneBlock{.blocks = 1, .threads = kThreads};

// In a fixed order, and with the same bits in every thread. By the whole block.
template <typename T, typename Combine>
__device__ T over_block(T value, Combine combine) {
  __shared__ T of_warps[kWarpSize];
  const auto over_warp = [&](T x) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      x = combine(x, __shfl_xor_sync(device::kAllLanes, x, distance));
    return x;
  };
  value = over_warp(value);
  __syncthreads();  // after the last call's reads
  if (device::lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return over_warp(of_warps[device::lane_index()]);
}

// Of term(0) to term(count - 1). A thread may take thousands, so they are added in float64.
template <typename Term>
__device__ double block_sum(int count, Term&& term) {
  double sum = 0;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) sum += term(i);
  return over_block(sum, [](double a, double b) { return a + b; });
}

__global__ void __launch_bounds__(kThreads)
    linear_loss_totals_kernel(const __grid_constant__ Labels labels, Totals* totals) {
  const int tokens = labels.reduction == Reduction::mean ? labels.tokens : 0;
  const double count =
      block_sum(tokens, [&](int i) { return Label(labels, i).counts ? 1.0F : 0.0F; });
  const double target_weights = block_sum(tokens, [&](int i) {
    const Label label(labels, i);
    return label.counts ? class_weight(labels, label.index) : 0;
  });
  double class_weights = labels.classes;
  double class_magnitudes = labels.classes;
  if (labels.class_weight && labels.smoothing != 0) {
    class_weights = block_sum(labels.classes, [&](int c) { return class_weight(labels, c); });
    class_magnitudes =
        block_sum(labels.classes, [&](int c) { return fabsf(class_weight(labels, c)); });
  }
  if (threadIdx.x == 0)
    *totals = Totals::of(labels, target_weights, count, class_weights, class_magnitudes);
}

__global__ void __launch_bounds__(kThreads)
    linear_loss_reduce_kernel(const float* losses, int tokens, const Totals* totals, float* loss) {
  const double sum = block_sum(tokens, [&](int i) { return losses[i]; });
  if (threadIdx.x == 0) *loss = reduced_loss(sum, *totals);
}

__global__ void __launch_bounds__(kThreads)
    linear_loss_factors_kernel(const __grid_constant__ Factors f) {
  float largest = FLT_MIN;
  for (int token = static_cast<int>(threadIdx.x); token < f.tokens; token += kThreads) {
    const float factor = f.of_rows[token] = f.factor(token);
    largest = fmaxf(largest, fabsf(factor));
  }
  if (f.largest == nullptr) return;
  largest = over_block(largest, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) *f.largest = largest;
  for (int token = static_cast<int>(threadIdx.x); token < f.tokens; token += kThreads)
    f.relative[token] = f.of_rows[token] / largest;
}

}  // namespace

void find_totals(const Labels& labels, Totals* totals, OnGpu gpu) {
  device::launch(linear_loss_totals_kernel, kOneBlock, gpu.context, labels, totals);
}

void sum_losses(const float* losses, int tokens, const Totals* totals, float* loss, OnGpu gpu) {
  device::launch(linear_loss_reduce_kernel, kOneBlock, gpu.context, losses, tokens, totals, loss);
}

void find_factors(const Factors& factors, OnGpu gpu) {
  device::launch(linear_loss_factors_kernel, kOneBlock, gpu.context, factors);
}

}  // namespace merganser::matmul::loss
