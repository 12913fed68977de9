#pragma once

#include "device/sm90/wgmma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm90/block.cuh"
#include "gemm/quantized/formats.cuh"
#include "gemm/quantized/sm90/config.h"

namespace merganser::matmul::quantized::sm90 {

namespace wgmma = device::wgmma;

// The tile's two halves are loaded apart, for gates and ups lie apart.
inline constexpr int kHalfColumns = kTileColumns / 2;
inline constexpr int kPanelK = kTileKBytes / 2;
// The K that is decoded at once, while the step before it multiplies.
inline constexpr int kStepK = 32;

// A K tile: 128 wide with 4-bit codes, and 64 with 8-bit ones, which leave half of `x` unused.
template <int kTokens>
struct alignas(1024) QuantizedStage {
  static constexpr int kMaxSteps = tile_k_of(4) / kStepK;

  char x[tile_k_of(4) / kPanelK][kTokens][kTileKBytes];
  // Row 4 r + i of a half is [i][r], so that ldmatrix gives a lane four neighbouring rows, whose
  // scales are one load. It is in TMA's 64-byte swizzle.
  char codes[2][4][kHalfColumns / 4][kStageCodeBytes];
  char scales[2][kMaxSteps * kHalfColumns * sizeof(float)];  // [group][row]
  char zeros[2][kMaxSteps * kHalfColumns];
};

struct ScaleLayout {
  DType dtype;
  Divisor by_group_size;
};

// A warp's part in its warpgroup's two MMAs, which give it the 32 rows from `first_row`.
template <int kTokens>
struct Mainloop {
  using Stage = QuantizedStage<kTokens>;

  Stage* stages;
  const ScaleLayout& layout;
  int first_row;
  int first_k_tile;
  int k_tiles;

  // Strips 2 r + m hold tokens 32 r to 32 r + 31 of MMA m. Only kWidth tokens are computed.
  template <typename Format, typename T, int kWidth, int kStrips, typename Pipeline>
  __device__ __forceinline__ void run(Strip (&result)[kStrips], Pipeline& pipeline) const {
    constexpr int kTileK = tile_k_of(Format::kBits);
    constexpr int kFragments = kWidth / kFragmentSize;
    const wgmma::SmemTile<false> first_x(stages[0].x);
    // Shared with the other loops, they would serialise the MMAs.
    AccFragment acc[2][kFragments]{};
    device::OperandFragment<T> weights[2][4];  // of two steps: two slices of each MMA
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int index = pipeline.wait();
      const Codes<Format, T> codes(*this, stages[index], (first_k_tile + k_tile) * kTileK);
      const auto x = first_x + index * sizeof(Stage);
#pragma unroll
      for (int step = 0; step < kTileK / kStepK; ++step) {
        auto& own = weights[step % 2];
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = codes.decode(2 * step + i / 2, i % 2);
        wgmma::fence(own);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int slice = 2 * step + i / 2;
          wgmma::mma(acc[i % 2], own[i],
                     (x + slice / x.kSlices * sizeof(stages->x[0]))[slice % x.kSlices], true);
        }
        wgmma::commit();
        wgmma::wait<1>();
        if (step == 0) pipeline.release(k_tile > 0);  // A branch here would serialise the MMAs.
      }
      __syncwarp();  // Every lane has read this stage.
    }
    wgmma::wait<0>();
    pipeline.release();
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      device::pin(acc[i % 2][i / 2]);
      result[i / 4 * 2 + i % 2].fragments[i / 2 % 2] = acc[i % 2][i / 2];
    }
  }

 private:
  // What a lane needs of a stage, for its four rows.
  template <typename Format, typename T>
  class Codes {
    static constexpr int kTileK = tile_k_of(Format::kBits);
    static constexpr int kWords = kStageCodeBytes / 16;
    static constexpr int kWordPairs = 16 / Format::kBits;
    static constexpr int kScaleK = std::is_same_v<Format, Nvfp4> ? Nvfp4::kGroupSize : kStepK;

   public:
    __device__ __forceinline__ Codes(const Mainloop& loop, Stage& stage, int first_k) {
      const unsigned lane = device::lane_index();
      const unsigned half = loop.first_row / kHalfColumns;
      const unsigned row = loop.first_row % kHalfColumns;
      const std::uint32_t own =
          device::shared_address(stage.codes[half][lane / 8][row / 4 + lane % 8]);
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        words_[i] = device::ldmatrix<T>(own + (i ^ lane / 2 % 4) * 16);

      // The stage's first group is the one that holds first_k.
      const auto entry = [&](int i) {
        const Divisor& by = loop.layout.by_group_size;
        const unsigned group = requires {
          Format::kGroupSize;
        } ? i : by.quotient(first_k + i * kScaleK) - by.quotient(first_k);
        return group * kHalfColumns + row + lane / 4 * 4;
      };
      with_scale_type<Format>(loop.layout.dtype,
                              [&]<DType kType>(std::integral_constant<DType, kType>) {
#pragma unroll
                                for (int i = 0; i < kTileK / kScaleK; ++i)
                                  load_scales<kType>(scales_[i], stage.scales[half], entry(i));
                              });
      if constexpr (kHasZeros<Format>) {
#pragma unroll
        for (int i = 0; i < kTileK / kScaleK; ++i)
          zeros_[i] = *reinterpret_cast<const std::uint32_t*>(stage.zeros[half] + entry(i));
      }
    }

    // 16 columns of one MMA's operand.
    [[nodiscard]] __device__ __forceinline__ device::OperandFragment<T> decode(int slice,
                                                                               int mma) const {
      const int group = slice * kFragmentSize / kScaleK;
      Two<T> zeros{};
      if constexpr (kHasZeros<Format>) zeros = Format::template zeros<T>(zeros_[group], mma);
      device::OperandFragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2;
        const int pair = 2 * slice + i / 2;
        const Two<T> values = Format::template decode<T>(
            words_[pair / kWordPairs].x[2 * mma + half], pair % kWordPairs, both(zeros, half));
        fragment.x[i] = bits_in(__hmul2_rn(values, both(scales_[group][mma], half)));
      }
      return fragment;
    }

   private:
    template <DType kType>
    __device__ __forceinline__ static void load_scales(Two<T> (&to)[2], const char* from,
                                                       unsigned entry) {
      const auto convert = two_scales<Format, T, kType>;
      if constexpr (kType == DType::float32) {
        const auto bits = *reinterpret_cast<const uint4*>(from + 4 * entry);
        to[0] = convert(bits.x, bits.y), to[1] = convert(bits.z, bits.w);
      } else if constexpr (kType == DType::float16 || kType == DType::bfloat16) {
        const auto bits = *reinterpret_cast<const uint2*>(from + 2 * entry);
        to[0] = convert(bits.x, 0), to[1] = convert(bits.y, 0);
      } else {
        const auto bits = *reinterpret_cast<const std::uint32_t*>(from + entry);
        to[0] = convert(bits, 0), to[1] = convert(bits >> 16, 0);
      }
    }

    device::OperandFragment<T> words_[kWords];  // a register for each row
    Two<T> scales_[kTileK / kScaleK][2];
    std::uint32_t zeros_[kTileK / kScaleK];
  };
};

}  // namespace merganser::matmul::quantized::sm90
