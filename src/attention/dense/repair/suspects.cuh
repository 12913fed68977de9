#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/dense/portable/operand.cuh"
#include "device/launch.cuh"

// How the repair kernels find their few strips. See docs/attention-kernel.md.
namespace merganser::attention::dense::repair {

using portable::kThreads;

enum class Need : std::uint8_t {
  nothing,
  large_rows,  // the main kernels left out the queries with a large lse
  everything,  // a hidden NaN may have reached the results
};

// Nonzero if either of two packed elements is NaN or infinite: only then does its exponent carry.
template <typename T>
__device__ std::uint32_t non_finite_bits(std::uint32_t pair) {
  constexpr std::uint32_t kExponents = std::is_same_v<T, device::bf16> ? 0x7f807f80 : 0x7c007c00;
  constexpr std::uint32_t kOnes = std::is_same_v<T, device::bf16> ? 0x00800080 : 0x04000400;
  return ((pair & kExponents) + kOnes) & 0x80008000;
}

// A product of zero and NaN spoils a whole column of a strip, so one row will show it.
template <typename T>
__device__ bool has_spoilt_column(const portable::Head<T>& results, Range rows) {
  const auto* row = reinterpret_cast<const uint4*>(results.data + rows.begin * results.stride);
  std::uint32_t bits = 0;
#pragma unroll 8
  for (int i = 0; i < results.columns / kVectorWidth; ++i) {
    const uint4 piece = row[i];
    bits |= non_finite_bits<T>(piece.x) | non_finite_bits<T>(piece.y) |
            non_finite_bits<T>(piece.z) | non_finite_bits<T>(piece.w);
  }
  return bits != 0;
}

// A hidden grad_p that overflows spoils a whole row instead.
template <typename T>
__device__ bool has_spoilt_row(const portable::Head<T>& results, Range rows) {
  std::uint32_t bits = 0;
#pragma unroll 16
  for (int row = rows.begin; row < rows.end; ++row) {
    bits |= non_finite_bits<T>(
        *reinterpret_cast<const std::uint32_t*>(results.data + row * results.stride));
  }
  return bits != 0;
}

// Each thread asks need_of(item) of another item, and the whole block then calls serve(item, need)
// for those that have one. Neighbouring items go to different blocks.
template <typename NeedOf, typename Serve>
__device__ __forceinline__ void for_each_suspect(unsigned items, NeedOf&& need_of, Serve&& serve) {
  __shared__ Need needs[kThreads];
#pragma unroll 1
  for (unsigned first = blockIdx.x; first < items; first += gridDim.x * kThreads) {
    const unsigned item = first + threadIdx.x * gridDim.x;
    const Need own = item < items ? need_of(item) : Need::nothing;
    if (__syncthreads_or(own != Need::nothing) == 0) continue;
    needs[threadIdx.x] = own;
    __syncthreads();
#pragma unroll 1
    for (unsigned i = 0; i < kThreads; ++i) {
      if (needs[i] != Need::nothing) serve(first + i * gridDim.x, needs[i]);
    }
  }
}

// One wave of blocks, so that a kernel with nothing to repair ends within microseconds.
inline unsigned blocks_for(unsigned items, const Context& context) {
  return std::min(items, 2U * device_info(context.device).multiprocessors);
}

}  // namespace merganser::attention::dense::repair
