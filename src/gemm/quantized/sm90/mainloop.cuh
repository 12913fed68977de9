#pragma once

#include "device/sm80/mma.cuh"
#include "device/sm90/wgmma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/quantized/sm90/stage.cuh"

namespace merganser::matmul::quantized::sm90 {

namespace wgmma = device::wgmma;

// A warp's 32 columns, as the 16 rows of each of two MMAs.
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
    // Shared with the other loops, they would serialise the MMAs.
    AccFragment acc[2][kFragments]{};
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int index = pipeline.wait();
      const Codes codes(stages[index].weights, layout, warp, (first_k_tile + k_tile) * kTileK);
      if constexpr (kWidth <= kFewTokens) {
        add_by_warp<T, kTileK>(acc, codes, index);
      } else {
        add_by_warpgroup<T, kTileK>(acc, codes, index);
      }
      __syncwarp();  // Every lane has read this stage.
      pipeline.release();
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      device::pin(acc[i % 2][i / 2]);
      result[i / 4 * 2 + i % 2].fragments[i / 2 % 2] = acc[i % 2][i / 2];
    }
  }

 private:
  template <typename T, typename Codes>
  __device__ __forceinline__ static device::OperandFragment<T> decode(const Codes& codes, int slice,
                                                                      int mma) {
    device::OperandFragment<T> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights.x[i] = bits_in(codes.decode(slice, mma, i));
    return weights;
  }

  // With wgmma. A step is decoded while the one before it multiplies.
  template <typename T, int kTileK, int kFragments, typename Codes>
  __device__ __forceinline__ void add_by_warpgroup(AccFragment (&acc)[2][kFragments],
                                                   const Codes& codes, int index) const {
    // Two steps are in registers, and the widest accumulator leaves room only for short ones.
    constexpr int kStepSlices = kFragments * kFragmentSize == kManyTokens ? 1 : 2;
    const auto x = wgmma::SmemTile<false>(stages[0].x) + index * sizeof(Stage);
#pragma unroll
    for (int first = 0; first < kTileK / kFragmentSize; first += kStepSlices) {
      device::OperandFragment<T> weights[2 * kStepSlices];
#pragma unroll
      for (int i = 0; i < 2 * kStepSlices; ++i) weights[i] = decode<T>(codes, first + i / 2, i % 2);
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
  }

  // With mma.sync. A few tokens leave the time to decoding, which a warpgroup's waits would stall.
  template <typename T, int kTileK, int kFragments, typename Codes>
  __device__ __forceinline__ void add_by_warp(AccFragment (&acc)[2][kFragments], const Codes& codes,
                                              int index) const {
    // mma.sync takes the two quarters of eight tokens in neighbouring registers.
    const unsigned lane = device::lane_index();
    const std::uint32_t own = device::shared_address(stages[index].x[0][lane % 8 + lane / 16 * 8]) +
                              (lane / 8 % 2 ^ lane % 8) * 16;
    constexpr int kPanelSlices = kPanelK / kFragmentSize;
#pragma unroll
    for (int slice = 0; slice < kTileK / kFragmentSize; ++slice) {
      const device::OperandFragment<T> weights[] = {decode<T>(codes, slice, 0),
                                                    decode<T>(codes, slice, 1)};
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const auto x = device::ldmatrix<T>((own ^ slice % kPanelSlices * 32) +
                                           slice / kPanelSlices * sizeof(stages->x[0]) +
                                           i * kFragmentSize * kTileKBytes);
#pragma unroll
        for (int mma = 0; mma < 2; ++mma)
          device::mma<T>(acc[mma][i], weights[mma], {{x.x[0], x.x[2], x.x[1], x.x[3]}});
      }
    }
  }
};

}  // namespace merganser::matmul::quantized::sm90
