#pragma once

#include "device/reduce.cuh"
#include "device/sm80/mma.cuh"
#include "device/vector.cuh"
#include "gemm/quantized/elements.h"
#include "gemm/quantized/formats.cuh"
#include "gemm/scaled/quantizer.h"
#include "moe/layer/few_slots.h"

// The two operands of a SlotProduct. A lane multiplies 16 bytes of a row, straight from memory,
// with the same columns of the vector, so the order of K within an MMA is free.
namespace merganser::moe_layer::sm90 {

namespace quantized = matmul::quantized;

// The formats besides the packed ones. Both are in the matrix's own order.
struct Plain {
  static constexpr int kBits = 16;
};
// The vector is quantised too, as for many tokens, and both are exact in float16.
struct BlockFloat8 {
  static constexpr int kBits = 8;
};

// The vectors of a block, in shared memory. Each is padded with zeros to whole steps.
template <typename Format, typename T>
class Vectors {
 public:
  static constexpr int kStepColumns = SlotProduct::kStepBytes * 8 / Format::kBits;

  __device__ Vectors(uint4* quads, int steps) : quads_(quads), steps_(steps) {}

  // By the whole block, for the rows of `in` from `first` on.
  __device__ __forceinline__ void load(const SlotProduct& p, const Divisor& by_steps,
                                       int first) const {
    constexpr int kStepQuads = kStepColumns / kVectorWidth;
    constexpr int kAtOnce = 4;
    const int all = steps_ * kStepQuads;
#pragma unroll 1
    for (int start = 0; start < all; start += kAtOnce * static_cast<int>(blockDim.x)) {
      device::Vector<T> values[kAtOnce]{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = start + static_cast<int>(i * blockDim.x + threadIdx.x);
        const int column = by_steps.remainder(index / kStepQuads) * kStepColumns +
                           index % kStepQuads * kVectorWidth;
        device::load_aligned_if<device::Reuse::often>(
            index < all && column < p.weight.columns, values[i],
            p.in.at<T>(first + by_steps.quotient(index / kStepQuads)) + column);
      }
#pragma unroll 1
      for (int i = 0; i < kAtOnce && start + i * static_cast<int>(blockDim.x) < all; ++i) {
        const int index = start + static_cast<int>(i * blockDim.x + threadIdx.x);
        uint4 quad = values[0].quads[0];
        if constexpr (std::is_same_v<Format, BlockFloat8>)
          quad = quantize(values[0], index / kStepQuads);
        if (index < all) quads_[index] = quad;
#pragma unroll
        for (int next = 1; next < kAtOnce; ++next) values[next - 1] = values[next];
      }
    }
  }

  // The pairs from a column of a step.
  [[nodiscard]] __device__ const uint4* at(int step, int column) const {
    return quads_ + (step * kStepColumns + column) / kVectorWidth;
  }
  [[nodiscard]] __device__ float& scale(int step) const {
    return reinterpret_cast<float*>(quads_ + steps_ * kStepColumns / kVectorWidth)[step];
  }

 private:
  // By whole warps: 16 lanes have a step.
  __device__ __forceinline__ uint4 quantize(const device::Vector<T>& x, int step) const {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) largest = max(largest, fp8::magnitude_bits(x[i]));
    const fp8::Quantizer quantizer(
        device::warp_reduce(largest, [](auto a, auto b) { return max(a, b); }, 16));
    if (step < steps_ && threadIdx.x % 16 == 0) scale(step) = quantizer.scale();
    const std::uint32_t low = quantizer.values(x[0], x[1], x[2], x[3]);
    const std::uint32_t high = quantizer.values(x[4], x[5], x[6], x[7]);
    const auto widened = [](std::uint32_t two) {
      return quantized::bits_in(quantized::from_e4m3<device::fp16>(two));
    };
    return {widened(low), widened(low >> 16), widened(high), widened(high >> 16)};
  }

  uint4* quads_;
  int steps_;  // of all the vectors
};

// A lane's part of a step: two runs of 16 bytes, in each of its two rows.
template <typename Format, typename T>
class StepWeights {
  static constexpr bool kPacked = requires { Format::kFormat; };
  static constexpr bool kBlockScaled = std::is_same_v<Format, BlockFloat8>;
  static constexpr int kRunColumns = 16 * 8 / Format::kBits;
  static constexpr int kWordPairs = 16 / Format::kBits;
  using Operand = std::conditional_t<kBlockScaled, device::fp16, T>;

 public:
  // With a negative expert, it loads nothing.
  __device__ __forceinline__ void load(const SlotProduct& p, int expert, const int (&rows)[2],
                                       int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = step * Vectors<Format, T>::kStepColumns + column_of(i / 2);
      const bool exists = expert >= 0 && column < p.weight.columns;
      codes_[i] = {};
      device::load_aligned_if<device::Reuse::none>(
          exists, codes_[i],
          reinterpret_cast<const T*>(row_of(p, expert, rows[i % 2]) + column * Format::kBits / 8));
      if constexpr (kPacked) {
        groups_[i] = {};
        if (exists)
          groups_[i] = {p.weight, Format::kFormat, p.by_group_size, expert, rows[i % 2], column};
      } else if (kBlockScaled && i < 2) {
        const matmul::Matrix& scales = p.weight.scales;
        const quantized::Index block{expert, rows[i] / matmul::kScaleBlock, step};
        scales_[i] = __float_as_uint(1);
        if (expert >= 0 && scales) {
          scales_[i] = scales.dtype == DType::uint8
                           ? __ldg(block.in(scales))
                           : __ldg(reinterpret_cast<const std::uint32_t*>(block.in(scales)));
        }
      }
    }
  }

  // Brings a step into L2, a row by each of a quad's first two lanes.
  __device__ static void prefetch(const SlotProduct& p, int expert, const int (&rows)[2],
                                  int step) {
    const int own = device::lane_index() % 4;
    device::prefetch_to_l2(
        row_of(p, expert, own == 0 ? rows[0] : rows[1]) + step * SlotProduct::kStepBytes,
        expert >= 0 && own < 2);
  }

  // The two rows' products with a step of the vectors. Every column of the MMA has the same.
  __device__ __forceinline__ float2 multiply(const SlotProduct& p,
                                             const Vectors<Format, T>& vectors, int step) const {
    device::AccFragment acc[2]{};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto upper = decoder(p, 2 * run);
      const auto lower = decoder(p, 2 * run + 1);
#pragma unroll
      for (int quad = 0; quad < kWordPairs; ++quad) {
        const uint4 x = vectors.at(step, column_of(run))[quad];
        const int pair = 4 * quad;
        device::mma<Operand>(acc[0], {{upper(pair), lower(pair), upper(pair + 1), lower(pair + 1)}},
                             {{x.x, 0, x.y, 0}});
        device::mma<Operand>(acc[1],
                             {{upper(pair + 2), lower(pair + 2), upper(pair + 3), lower(pair + 3)}},
                             {{x.z, 0, x.w, 0}});
      }
    }
    const float2 sums{acc[0](0, 0) + acc[1](0, 0), acc[0](1, 0) + acc[1](1, 0)};
    if constexpr (!kBlockScaled) return sums;
    const auto scale = [&](std::uint32_t bits) {
      return vectors.scale(step) * (p.weight.scales.dtype == DType::uint8
                                        ? quantized::e8m0_value(bits)
                                        : __uint_as_float(bits));
    };
    return {sums.x * scale(scales_[0]), sums.y * scale(scales_[1])};
  }

 private:
  __device__ static int column_of(int run) {
    return (4 * run + device::lane_index() % 4) * kRunColumns;
  }

  __device__ static const char* row_of(const SlotProduct& p, int expert, int row) {
    return static_cast<const char*>(p.weight.codes.data) +
           p.weight.codes.offset(0, expert, row) * ceil_div(Format::kBits, 8);
  }

  // A function that gives a run's pairs of weights, counted in the order of their columns.
  __device__ __forceinline__ auto decoder(const SlotProduct& p, int index) const {
    const auto& words = codes_[index].pairs;
    if constexpr (kPacked) {
      const auto decoded = groups_[index].template decoder<Format, T>(p.weight.scales.dtype);
      return [&words, decoded](int pair) { return decoded(words[pair % 4], pair / 4); };
    } else if constexpr (kBlockScaled) {
      return [&words](int pair) {
        return quantized::bits_in(quantized::from_e4m3<Operand>(words[pair / 2] >> pair % 2 * 16));
      };
    } else {
      return [&words](int pair) { return words[pair]; };
    }
  }

  device::Vector<T> codes_[4];  // run by run
  quantized::GroupBits groups_[4];
  std::uint32_t scales_[2];  // as bits, since converting them would wait for the loads
};

}  // namespace merganser::moe_layer::sm90
