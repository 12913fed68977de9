#include <algorithm>
#include <cfloat>

#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "gemm/loss/patches.cuh"
#include "gemm/loss/steps.h"

namespace merganser::matmul::loss {
namespace {

// Sums and maxima over all tokens. Beside the products these are tiny, so each is a single block.
constexpr int kThreads = kWarpSize * kWarpSize;
constexpr device::LaunchShape kOneBlock{.blocks = 1, .threads = kThreads};

// In a fixed order, and with the same bits in every thread. By the whole block.
template <typename T, typename Combine>
__device__ T over_block(T value, Combine combine) {
  __shared__ T of_warps[kWarpSize];
  value = device::warp_reduce(value, combine);
  __syncthreads();  // after the last call's reads
  if (device::lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return device::warp_reduce(of_warps[device::lane_index()], combine);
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

namespace {

constexpr int kScalingThreads = 128;
constexpr int kBlockColumns = 8192;

// A block takes part of a row, in vectors as far as those are aligned.
template <typename From, typename To>
__global__ void __launch_bounds__(kScalingThreads)
    linear_loss_scale_kernel(const __grid_constant__ RowScaling s, int vector_columns) {
  const float factor = *s.factors.at<float>(blockIdx.x);
  const std::int64_t thread = blockIdx.y * kScalingThreads + threadIdx.x;
  const std::int64_t threads = gridDim.y * kScalingThreads;
  for (std::int64_t column = thread * kVectorWidth; column < vector_columns;
       column += threads * kVectorWidth) {
    device::Vector<From> from{};
    device::load_aligned_if<device::Reuse::none>(true, from,
                                                 s.from.at<From>(0, 0, blockIdx.x, column));
    const auto to =
        device::Vector<To>::from([&](int i) { return absorbing_product(from[i], factor); });
    device::store_aligned_if(true, to, s.to.at<To>(0, 0, blockIdx.x, column));
  }
  for (std::int64_t column = vector_columns + thread; column < s.columns; column += threads) {
    const auto from = static_cast<float>(*s.from.at<From>(0, 0, blockIdx.x, column));
    *s.to.at<To>(0, 0, blockIdx.x, column) = To(absorbing_product(from, factor));
  }
}

}  // namespace

void scale_rows(const RowScaling& s, OnGpu gpu) {
  if (s.rows == 0 || s.columns == 0) return;
  constexpr int kMaxParts = 65535;
  const bool aligned = s.from.rows_aligned(16) && s.to.rows_aligned(16);
  const dim3 blocks(s.rows, std::clamp(s.columns / kBlockColumns, 1, kMaxParts));
  device::dispatch_16_bit(s.to.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(s.from.dtype == DType::float32 ? linear_loss_scale_kernel<float, T>
                                                  : linear_loss_scale_kernel<T, T>,
                   {.blocks = blocks, .threads = kScalingThreads}, gpu.context, s,
                   aligned ? s.columns - s.columns % kVectorWidth : 0);
  });
}

}  // namespace merganser::matmul::loss
