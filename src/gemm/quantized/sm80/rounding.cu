// A block for each row, which it reads twice: the second time from L1.
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "gemm/formats/decode.cuh"
#include "gemm/quantized/rounding.h"
#include "gemm/scaled/quantizer.h"

namespace merganser::matmul::quantized {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kThreadColumns = 2 * kVectorWidth;

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    round_rows_kernel(const __grid_constant__ RowRounding p) {
  using device::Vector;
  __shared__ std::uint32_t largest_of_warp[kMaxThreads / kWarpSize];
  const std::int64_t source = p.source_of(static_cast<int>(blockIdx.x));
  // Of each 32 columns, one thread has the first and third eight, and the next has the others.
  const auto for_each_part = [&](auto visit) {
#pragma unroll 2
    for (unsigned part = threadIdx.x; part < p.columns / kThreadColumns; part += blockDim.x) {
      const unsigned column = part / 2 * kRowCodes + part % 2 * kVectorWidth;
      Vector<T> x[2]{};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        device::load_aligned_if<device::Reuse::often>(
            source >= 0, x[i], p.in.at<T>(source) + column + i * kThreadColumns);
      }
      visit(part, column, x[0], x[1]);
    }
  };

  const auto larger = [](std::uint32_t a, std::uint32_t b) { return max(a, b); };
  std::uint32_t largest = 0;
  for_each_part([&](unsigned, unsigned, const Vector<T>& low, const Vector<T>& high) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      largest = max(largest, max(fp8::magnitude_bits(low[i]), fp8::magnitude_bits(high[i])));
  });
  largest = device::warp_reduce(largest, larger);
  if (device::lane_index() == 0) largest_of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  for (unsigned i = 0; i < blockDim.x / kWarpSize; ++i) largest = max(largest, largest_of_warp[i]);
  const fp8::Quantizer quantizer(largest);
  if (threadIdx.x == 0) *p.scales.at<float>(blockIdx.x) = quantizer.scale();

  for_each_part([&](unsigned part, unsigned column, const Vector<T>& low, const Vector<T>& high) {
    std::uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = quantizer.values(low[2 * i], high[2 * i], low[2 * i + 1], high[2 * i + 1]);
    if (p.values.dtype == DType::float8_e4m3fn) {
      *reinterpret_cast<uint4*>(p.values.at<char>(blockIdx.x) + part * kThreadColumns) = {
          words[0], words[1], words[2], words[3]};
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<T> wide;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        wide.pairs[i] = bits_in(from_e4m3<T>(__byte_perm(words[i], 0, half == 0 ? 0x20 : 0x31)));
      device::store_aligned_if(true, wide,
                               p.values.at<T>(blockIdx.x) + column + half * kThreadColumns);
    }
  });
}

}  // namespace

void RowRounding::launch(const Context& context) const {
  if (rows == 0) return;
  const int warps = ceil_div(columns, 2 * kThreadColumns * kWarpSize);
  const unsigned threads = std::clamp(warps * kWarpSize, kWarpSize, kMaxThreads);
  device::dispatch_16_bit(in.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(round_rows_kernel<T>, {static_cast<unsigned>(rows), threads}, context, *this);
  });
}

}  // namespace merganser::matmul::quantized
