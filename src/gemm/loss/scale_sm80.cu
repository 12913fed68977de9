#include <algorithm>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "gemm/loss/steps.h"

namespace merganser::matmul::loss {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = 8192;

// A block takes part of a row, in vectors as far as those are aligned.
template <typename From, typename To>
__global__ void __launch_bounds__(kThreads)
    linear_loss_scale_kernel(const __grid_constant__ RowScaling s, int vector_columns) {
  const float factor = *s.factors.at<float>(blockIdx.x);
  const std::int64_t thread = blockIdx.y * kThreads + threadIdx.x;
  const std::int64_t threads = gridDim.y * kThreads;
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
                   {.blocks = blocks, .threads = kThreads}, gpu.context, s,
                   aligned ? s.columns - s.columns % kVectorWidth : 0);
  });
}

}  // namespace merganser::matmul::loss
