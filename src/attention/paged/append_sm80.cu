#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/paged/append.h"
#include "device/launch.cuh"
#include "device/vector.cuh"

namespace merganser::attention::paged {
namespace {

constexpr int kMaxThreads = 256;

template <typename T>
__device__ void store(const device::Vector<T>& vector, const Transfer& transfer,
                      std::int64_t offset) {
  const auto scaled = [&](int i) { return vector[i] / transfer.scale; };
  if (transfer.cache.dtype == DType::float8_e4m3fn) {
    std::uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      bytes |= std::uint64_t{saturated_e4m3(scaled(i))} << 8 * i;
    *reinterpret_cast<std::uint64_t*>(transfer.cache.at<std::uint8_t>() + offset) = bytes;
  } else {
    *reinterpret_cast<device::Vector<T>*>(transfer.cache.at<T>() + offset) =
        transfer.scale == 1 ? vector : device::Vector<T>::from(scaled);
  }
}

// A thread block has the keys of one token, or its values.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    append_to_cache_kernel(const __grid_constant__ AppendProblem problem) {
  const Transfer& transfer = blockIdx.y == 0 ? problem.keys : problem.values;
  const int batch = static_cast<int>(blockIdx.x) / problem.tokens;
  const int token = static_cast<int>(blockIdx.x) % problem.tokens;
  const Slot slot = problem.slot(batch, token);
  if (slot.page == kNoPage) return;
  for (int i = static_cast<int>(threadIdx.x) * kVectorWidth; i < problem.heads * transfer.size;
       i += static_cast<int>(blockDim.x) * kVectorWidth) {
    const int head = i / transfer.size;
    const int channel = i % transfer.size;
    device::Vector<T> vector{};
    device::load_aligned_if<device::Reuse::none>(
        true, vector, transfer.tokens.at<T>(batch, token, head) + channel);
    store(vector, transfer, transfer.cache.offset(slot.page, slot.offset, head) + channel);
  }
}

}  // namespace

void append_sm80(const AppendProblem& problem, const Context& context) {
  if (problem.empty()) return;
  const int vectors =
      problem.heads * std::max(problem.keys.size, problem.values.size) / kVectorWidth;
  const device::LaunchShape shape{
      .blocks = dim3(problem.all_tokens(), problem.values.size > 0 ? 2 : 1),
      .threads =
          dim3(std::clamp(ceil_div(vectors, kWarpSize) * kWarpSize, kWarpSize, kMaxThreads))};
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    device::launch(append_to_cache_kernel<T>, shape, context, problem);
  };
  if (problem.keys.tokens.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.keys.tokens.dtype, launch);
}

}  // namespace merganser::attention::paged
