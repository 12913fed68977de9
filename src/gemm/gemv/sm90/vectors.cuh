#pragma once

#include "device/reduce.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/vector.cuh"
#include "gemm/formats/decode.cuh"
#include "gemm/gemv/sm90/config.h"
#include "gemm/scaled/quantizer.h"

namespace merganser::matmul::gemv::sm90 {

// The formats besides the packed ones. Both are in the matrix's own order.
struct Plain {
  static constexpr int kBits = 16;
};
// The vectors are quantised too, as for many tokens, and both are exact in float16.
struct BlockFloat8 {
  static constexpr int kBits = 8;
};

// A lane multiplies a run of 16 bytes of a row with the same columns of a vector, so the order of K
// within an MMA is free. A step has two runs for each lane of a quad.
template <typename Format>
inline constexpr int kRunColumns = 16 * 8 / Format::kBits;
template <typename Format>
inline constexpr int kStepColumns = kStepBytes * 8 / Format::kBits;

// The vectors of a block, in shared memory, where each is padded with zeros to whole steps.
template <typename Format, typename T>
class Vectors {
  static constexpr int kRunQuads = kRunColumns<Format> / kVectorWidth;
  static constexpr int kStepQuads = kStepColumns<Format> / kVectorWidth;

 public:
  __device__ Vectors(uint4* quads, const Config& config, const Divisor& by_steps, int count)
      : quads_(quads), config_(config), by_steps_(by_steps), count_(count) {}

  // These two are by the whole block. Lane v gives the row of `in` that is vector v.
  __device__ __forceinline__ void request(const Gemv& p, int own_row) const {
    for_each_quad([&](bool exists, int vector, int /*step*/, int column, uint4* to) {
      const int row = __shfl_sync(device::kAllLanes, own_row, vector);
      const int elements = min(max(p.weight.columns - column, 0), kVectorWidth);
      if (!exists) return;
      device::cp_async::copy<sizeof(uint4)>(device::shared_address(to),
                                            p.in.at<T>(row) + (elements > 0 ? column : 0),
                                            elements * sizeof(T));
    });
  }

  __device__ __forceinline__ void wait() const {
    device::cp_async::wait_all();
    if constexpr (std::is_same_v<Format, BlockFloat8>) {
      for_each_quad([&](bool exists, int vector, int step, int /*column*/, uint4* quad) {
        quantize(exists, quad, scale(vector, step));
      });
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ uint4* at(int vector, int step) const {
    return quads_ + vector * config_.vector_quads() + step * kStepQuads;
  }
  // Within a step, that of a quad's first lane. Those of the other three follow it.
  __device__ static constexpr unsigned place(unsigned run, unsigned quad) {
    return (run * kRunQuads + quad) * 4;
  }
  [[nodiscard]] __device__ float& scale(int vector, int step) const {
    return reinterpret_cast<float*>(at(config_.vectors(), 0))[step * config_.vectors() + vector];
  }
  [[nodiscard]] __device__ float* end() const {
    return &scale(0, config_.steps + config_.steps % 2);
  }

 private:
  // By whole warps, some of whose lanes may have none.
  __device__ __forceinline__ void for_each_quad(auto visit) const {
    const unsigned all = count_ * config_.steps * kStepQuads;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i - device::lane_index() < all; i += blockDim.x) {
      const unsigned own = i % kStepQuads;
      const int vector = by_steps_.quotient(i / kStepQuads);
      const int step = by_steps_.remainder(i / kStepQuads);
      const unsigned run = own / kRunQuads;
      visit(i < all, vector, step, step * kStepColumns<Format> + own * kVectorWidth,
            at(vector, step) + place(run / 4, own % kRunQuads) + run % 4);
    }
  }

  // By whole warps: 16 lanes have a step.
  __device__ __forceinline__ static void quantize(bool exists, uint4* quad, float& scale) {
    device::Vector<T> x{};
    if (exists) x.quads[0] = *quad;
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) largest = max(largest, fp8::magnitude_bits(x[i]));
    const fp8::Quantizer quantizer(
        device::warp_reduce(largest, [](auto a, auto b) { return max(a, b); }, kStepQuads));
    const std::uint32_t low = quantizer.values(x[0], x[1], x[2], x[3]);
    const std::uint32_t high = quantizer.values(x[4], x[5], x[6], x[7]);
    const auto widened = [](std::uint32_t two) {
      return quantized::bits_in(quantized::from_e4m3<device::fp16>(two));
    };
    if (!exists) return;
    *quad = {widened(low), widened(low >> 16), widened(high), widened(high >> 16)};
    if (threadIdx.x % kStepQuads == 0) scale = quantizer.scale();
  }

  uint4* quads_;
  const Config& config_;
  const Divisor& by_steps_;
  int count_;
};

}  // namespace merganser::matmul::gemv::sm90
