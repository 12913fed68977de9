#pragma once

#include "gemm/quantized/sm90/mainloop.cuh"

namespace merganser::matmul::quantized::sm90 {

// For x of float8 and int4 codes (W4A8). The codes multiply unscaled, and each K tile's product is
// then promoted: scaled, and added to a second accumulator. One warpgroup promotes while the other
// multiplies.
struct Float8Mainloop {
  static constexpr int kTokens = kManyTokens;
  static constexpr bool kTransposed = false;
  using Stage = QuantizedStage<kTokens, 1>;

  static constexpr WeightFormat format = WeightFormat::int4;
  DType scale_type;

  template <int kStrips, typename Pipeline>
  __device__ __forceinline__ void run(Strip (&result)[kStrips], const Stage* stages,
                                      const WarpWork& work, Pipeline& pipeline) const {
    if (work.tokens <= kTokens / 2) return run_as<kTokens / 2>(result, stages, work, pipeline);
    run_as<kTokens>(result, stages, work, pipeline);
  }

 private:
  static constexpr std::uint32_t kEachByte = 0x01010101;
  // The bytes 0 to 16 are those multiples of 2^-9 in e4m3.
  static constexpr std::uint32_t kLargestMagnitude = 16;
  static constexpr float kUnits = 512;

  // Zero point less code, as sign and magnitude, for the low nibble of each byte.
  __device__ static std::uint32_t negated_e4m3(std::uint32_t word, std::uint32_t zeros) {
    const std::uint32_t codes = word & 0x0f * kEachByte;
    const std::uint32_t is_not_below = codes + (0x80 * kEachByte - zeros);
    return __vabsdiffu4(codes, zeros) | (is_not_below & 0x80 * kEachByte);
  }

  template <int kWidth, int kStrips, typename Pipeline>
  __device__ __forceinline__ void run_as(Strip (&result)[kStrips], const Stage* stages,
                                         const WarpWork& work, Pipeline& pipeline) const {
    constexpr int kFragments = kWidth / kFragmentSize;
    const unsigned lane = device::lane_index();
    const wgmma::SmemTile<false> first_x(stages[0].x);
    AccFragment acc[2][kFragments]{};
    AccFragment partial[kFragments];
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile) {
      const int index = pipeline.wait();
      const WeightStage& stage = stages[index].weights;
      const auto x = first_x + index * sizeof(Stage);
#pragma unroll
      for (int mma = 0; mma < 2; ++mma) {
        const unsigned first_row = work.columns.offset + lane / 4 * 4 + 2 * mma;
        const unsigned two_zeros =
            *reinterpret_cast<const std::uint16_t*>(stage.zeros[work.columns.half] + first_row);
        const std::uint32_t zeros[] = {__byte_perm(two_zeros, 0, 0x0000),
                                       __byte_perm(two_zeros, 0, 0x1111)};

        device::OperandFragment<wgmma::e4m3> words;  // both rows' of two slices
#pragma unroll
        for (int slice = 0; slice < x.kSlices; ++slice) {
          if (slice % 2 == 0) {
            words = device::ldmatrix<wgmma::e4m3>(
                row_address(stage, work.columns, 2 * mma + lane / 8 % 2, slice + lane / 16));
          }
          if (slice >= 2) wgmma::wait<1>();  // Only two slices' operands have registers.
          device::OperandFragment<wgmma::e4m3> codes[1];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            codes->x[i] = negated_e4m3(words.x[slice % 2 * 2 + i % 2] >> i / 2 * 4, zeros[i % 2]);
          wgmma::fence(codes);
          wgmma::mma(partial, *codes, x[slice], slice > 0);
          wgmma::commit();
        }
        float2 scales = scales_of(stage.scales[work.columns.half], first_row);
        if (zeros[0] > kLargestMagnitude * kEachByte) scales.x = NAN;
        if (zeros[1] > kLargestMagnitude * kEachByte) scales.y = NAN;
        wgmma::wait<0>(partial);
        if (mma == 1) {
          __syncwarp();  // Every lane has read this stage.
          pipeline.release();
        }
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          acc[mma][i] = AccFragment::from([&](int half, int slot) {
            return fmaf(partial[i](half, slot), half == 0 ? scales.x : scales.y,
                        acc[mma][i](half, slot));
          });
          device::pin(acc[mma][i]);
        }
      }
    }
    to_strips(result, acc, -kUnits);
  }

  // With no branch, which would serialise the MMAs.
  [[nodiscard]] __device__ float2 scales_of(const char* scales, unsigned first_row) const {
    const bool is_wide = scale_type == DType::float32;
    const auto* words =
        reinterpret_cast<const std::uint32_t*>(scales + first_row * (is_wide ? 4 : 2));
    const float2 wide{__uint_as_float(words[0]), __uint_as_float(words[1])};
    const float2 of_bfloat16 = device::unpack<bf16>(words[0]);
    const float2 of_float16 = device::unpack<fp16>(words[0]);
    const bool is_half = scale_type == DType::float16;
    const float2 narrow{is_half ? of_float16.x : of_bfloat16.x,
                        is_half ? of_float16.y : of_bfloat16.y};
    return {is_wide ? wide.x : narrow.x, is_wide ? wide.y : narrow.y};
  }
};

}  // namespace merganser::matmul::quantized::sm90
