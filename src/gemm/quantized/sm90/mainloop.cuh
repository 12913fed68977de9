#pragma once

#include "device/sm90/wgmma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/quantized/sm90/stage.cuh"

namespace merganser::matmul::quantized::sm90 {

namespace wgmma = device::wgmma;

// A warp's part in a work tile.
struct WarpWork {
  WarpColumns columns;
  int tokens;
  int first_k_tile;
  int k_tiles;
};

// Strip 2 r + m gets tokens 32 r to 32 r + 31 of MMA m.
template <int kStrips, int kFragments>
__device__ __forceinline__ void to_strips(Strip (&result)[kStrips],
                                          AccFragment (&acc)[2][kFragments], float factor) {
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    device::pin(acc[i % 2][i / 2]);
    result[i / 4 * 2 + i % 2].fragments[i / 2 % 2] = AccFragment::from(
        [&](int half, int slot) { return acc[i % 2][i / 2](half, slot) * factor; });
  }
}

// For x of 16 bits. A warp has a part in its warpgroup's two MMAs, and decodes step i + 1 while
// step i multiplies.
template <int kTileTokens, bool kForGradient>
struct Mainloop {
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kTransposed = kForGradient;
  using Stage = QuantizedStage<kTokens, 2>;

  WeightFormat format;
  DType dtype;
  ScaleLayout layout;

  template <int kStrips, typename Pipeline>
  __device__ __forceinline__ void run(Strip (&result)[kStrips], const Stage* stages,
                                      const WarpWork& work, Pipeline& pipeline) const {
    with_format(format, dtype, [&]<typename Format, typename T>(Format, T) {
      // Gradients seldom have so few tokens that it pays.
      if constexpr (!kTransposed) {
        if (work.tokens <= kTokens / 2)
          return run_as<Format, T, kTokens / 2>(result, stages, work, pipeline);
      }
      run_as<Format, T, kTokens>(result, stages, work, pipeline);
    });
  }

 private:
  // Only kWidth tokens are computed.
  template <typename Format, typename T, int kWidth, int kStrips, typename Pipeline>
  __device__ __forceinline__ void run_as(Strip (&result)[kStrips], const Stage* stages,
                                         const WarpWork& work, Pipeline& pipeline) const {
    const wgmma::SmemTile<false> first_x(stages[0].x);
    // Shared with the other loops, they would serialise the MMAs.
    AccFragment acc[2][kWidth / kFragmentSize]{};
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile) {
      const int index = pipeline.wait();
      const WeightStage& weights = stages[index].weights;
      const auto multiply_as = [&]<typename Own>(Own) {
        using Codes = std::conditional_t<kTransposed, ColumnCodes<Own, T>, RowCodes<Own, T>>;
        const int first_k = (work.first_k_tile + k_tile) * tile_k_of(Own::kBits);
        multiply<Own, T>(acc, Codes(weights, layout, work.columns, first_k),
                         first_x + index * sizeof(Stage));
      };
      // With many tokens, the tensor cores set the pace.
      if constexpr (kMayBeSmall<Format, T> && kTokens == kFewTokens) {
        has_small_scales(weights) ? multiply_as(SmallMxfp4{}) : multiply_as(Format{});
      } else {
        multiply_as(Format{});
      }
      __syncwarp();  // Every lane has read this stage.
      pipeline.release();
    }
    to_strips(result, acc, kSumFactor<Format>);
  }

  // One stage.
  template <typename Format, typename T, int kFragments>
  __device__ __forceinline__ static void multiply(AccFragment (&acc)[2][kFragments],
                                                  const auto& codes, wgmma::SmemTile<false> x) {
    // Two steps' operands are in registers, and the widest accumulator leaves room only for short
    // ones.
    constexpr int kStepSlices = kFragments * kFragmentSize == kManyTokens ? 1 : 2;
#pragma unroll
    for (int first = 0; first < tile_k_of(Format::kBits) / kFragmentSize; first += kStepSlices) {
      device::OperandFragment<T> weights[2 * kStepSlices];
#pragma unroll
      for (int i = 0; i < 8 * kStepSlices; ++i)
        weights[i / 4].x[i % 4] = bits_in(codes.decode(first + i / 8, i / 4 % 2, i % 4));
      wgmma::fence(weights);
#pragma unroll
      for (int i = 0; i < 2 * kStepSlices; ++i) {
        const int slice = first + i / 2;
        const auto panel = x + slice / x.kSlices * sizeof(Stage::x[0]);
        wgmma::mma(acc[i % 2], weights[i], panel[slice % x.kSlices], true);
      }
      wgmma::commit();
      wgmma::wait<1>();
    }
    // The other warpgroup fills this gap. Were MMAs in flight around the loop, ptxas would keep
    // their operands' registers through the whole kernel, for every format.
    wgmma::wait<0>();
  }
};

}  // namespace merganser::matmul::quantized::sm90
