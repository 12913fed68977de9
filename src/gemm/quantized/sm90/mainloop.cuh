#pragma once

#include "device/sm90/wgmma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/quantized/sm90/stage.cuh"

namespace merganser::matmul::quantized::sm90 {

namespace wgmma = device::wgmma;

// A warp's part in its warpgroup's two MMAs. It decodes step i + 1 while step i multiplies.
template <int kTokens, bool kTransposed>
struct Mainloop {
  using Stage = QuantizedStage<kTokens>;

  const Stage* stages;
  const ScaleLayout& layout;
  WarpColumns warp;
  int first_k_tile;
  int k_tiles;

  // Strip 2 r + m gets tokens 32 r to 32 r + 31 of MMA m. Only kWidth tokens are computed.
  template <typename Format, typename T, int kWidth, int kStrips, typename Pipeline>
  __device__ __forceinline__ void run(Strip (&result)[kStrips], Pipeline& pipeline) const {
    using Codes = std::conditional_t<kTransposed, ColumnCodes<Format, T>, RowCodes<Format, T>>;
    constexpr int kTileK = tile_k_of(Format::kBits);
    constexpr int kFragments = kWidth / kFragmentSize;
    // Two steps' operands are in registers, and the widest accumulator leaves room only for short
    // ones.
    constexpr int kStepSlices = kWidth == kManyTokens ? 1 : 2;
    const wgmma::SmemTile<false> first_x(stages[0].x);
    // Shared with the other loops, they would serialise the MMAs.
    AccFragment acc[2][kFragments]{};
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int index = pipeline.wait();
      const Codes codes(stages[index].weights, layout, warp, (first_k_tile + k_tile) * kTileK);
      const auto x = first_x + index * sizeof(Stage);
#pragma unroll
      for (int first = 0; first < kTileK / kFragmentSize; first += kStepSlices) {
        device::OperandFragment<T> weights[2 * kStepSlices];
#pragma unroll
        for (int i = 0; i < 8 * kStepSlices; ++i)
          weights[i / 4].x[i % 4] = bits_in(codes.decode(first + i / 8, i / 4 % 2, i % 4));
        wgmma::fence(weights);
#pragma unroll
        for (int i = 0; i < 2 * kStepSlices; ++i) {
          const int slice = first + i / 2;
          const auto panel = x + slice / x.kSlices * sizeof(stages->x[0]);
          wgmma::mma(acc[i % 2], weights[i], panel[slice % x.kSlices], true);
        }
        wgmma::commit();
        wgmma::wait<1>();
      }
      // The other warpgroup fills this gap. Were MMAs in flight around the loop, ptxas would keep
      // their operands' registers through the whole kernel, for every format.
      wgmma::wait<0>();
      __syncwarp();  // Every lane has read this stage.
      pipeline.release();
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      device::pin(acc[i % 2][i / 2]);
      result[i / 4 * 2 + i % 2].fragments[i / 2 % 2] = acc[i % 2][i / 2];
    }
  }
};

}  // namespace merganser::matmul::quantized::sm90
