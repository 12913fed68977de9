#pragma once

#include "device/smem_tile.cuh"
#include "gemm/formats/decode.cuh"
#include "gemm/quantized/sm90/config.h"

// A stage of the pipeline, and how a lane decodes its part of the MMAs' operands from one.
namespace merganser::matmul::quantized::sm90 {

using device::kFragmentSize;

// The tile's two halves are loaded apart, for gates and ups lie apart.
inline constexpr int kHalfColumns = kTileColumns / 2;

// The weights of each half of a tile, as TMA leaves them. RowCodes and ColumnCodes say how they
// lie.
struct WeightStage {
  char codes[2][kHalfColumns * kStageCodeBytes];
  char scales[2][tile_k_of(4) / kRowCodes * kHalfColumns * sizeof(float)];
  char zeros[2][tile_k_of(4) / kRowCodes * kHalfColumns];
};

// A K tile: 128 wide with 4-bit codes, and 64 with 8-bit ones, which leave half of `x` unused.
template <int kTokens, int kElementBytes>
struct alignas(1024) QuantizedStage {
  char x[tile_k_of(4) * kElementBytes / kTileKBytes][kTokens][kTileKBytes];
  WeightStage weights;
};

struct ScaleLayout {
  DType dtype;
  Divisor by_group_size;
  int group_shift;  // for int4, whose groups are powers of two or whole rows

  explicit ScaleLayout(const PackedWeight& weight)
      : dtype(weight.scales.dtype),
        by_group_size(weight.group_size),
        group_shift(std::bit_width(weight.group_size - 1U)) {}

  // The group of the column `offset` past `first`, counted from that of `first`.
  template <typename Format>
  [[nodiscard]] __device__ unsigned group(unsigned first, unsigned offset) const {
    if constexpr (requires { Format::kGroupSize; }) return offset / Format::kGroupSize;
    if constexpr (std::is_same_v<Format, Int4>) return offset >> group_shift;
    return by_group_size.quotient(first + offset) - by_group_size.quotient(first);
  }
};

// For RowCodes of mxfp4. It looks at both halves, so that a warpgroup's warps agree.
__device__ inline bool has_small_scales(const WeightStage& stage) {
  static_assert(tile_k_of(4) / Mxfp4::kGroupSize * kHalfColumns == kWarpSize * sizeof(uint4));
  std::uint32_t bits = 0;
#pragma unroll
  for (const auto& half : stage.scales) {
    const uint4 own = reinterpret_cast<const uint4*>(half)[device::lane_index()];
    bits |= own.x | own.y | own.z | own.w;
  }
  return __all_sync(device::kAllLanes, (bits & SmallMxfp4::kLargeScales) == 0) != 0;
}

// Where a warp is: its 32 columns of the product are those from `offset` of a tile's half.
struct WarpColumns {
  unsigned half;
  unsigned offset;
  unsigned half_start;  // in the product
};

// So many neighbouring scales, as pairs.
template <typename Format, typename T, DType kType, int kPairs>
__device__ __forceinline__ void load_scales(Two<T> (&to)[kPairs], const char* scales,
                                            unsigned first) {
  constexpr int kPairBytes = 2 * size_of(kType);
  struct alignas(kPairs * kPairBytes) Bits {
    std::conditional_t<kPairBytes == 2, std::uint16_t, std::uint32_t> of[kPairs]
                                                                        [ceil_div(kPairBytes, 4)];
  };
  const Bits bits = *reinterpret_cast<const Bits*>(scales + first * size_of(kType));
#pragma unroll
  for (int i = 0; i < kPairs; ++i)
    to[i] = two_scales<Format, T, kType>(bits.of[i][0], bits.of[i][kPairBytes / 8]);
}

// In x W^T, a lane has four of the weight's rows. Row 4 r + i of a half is line 32 i + r of the
// codes, so that ldmatrix makes those four neighbours, whose scales are then one load. This is
// where a lane points for 16 bytes of one of the four.
__device__ inline std::uint32_t row_address(const WeightStage& stage, WarpColumns warp,
                                            unsigned row, unsigned vector) {
  const unsigned lane = device::lane_index();
  const unsigned line = row * (kHalfColumns / 4) + warp.offset / 4 + lane % 8;
  return device::shared_address(stage.codes[warp.half]) + line * kStageCodeBytes +
         (vector ^ lane / 2 % 4) * 16;
}

// For x W^T. Scales and zeros are [group][row].
template <typename Format, typename T>
class RowCodes {
  static constexpr int kWords = kStageCodeBytes / 16;
  static constexpr int kWordPairs = 16 / Format::kBits;
  static constexpr int kScaleK = std::is_same_v<Format, Nvfp4> ? Nvfp4::kGroupSize : kRowCodes;
  static constexpr int kScales = tile_k_of(Format::kBits) / kScaleK;

 public:
  __device__ __forceinline__ RowCodes(const WeightStage& stage, const ScaleLayout& layout,
                                      WarpColumns warp, int first_k) {
    const unsigned lane = device::lane_index();
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words_[i] = device::ldmatrix<T>(row_address(stage, warp, lane / 8, i));

    const auto entry = [&](int i) {
      return layout.group<Format>(first_k, i * kScaleK) * kHalfColumns + warp.offset + lane / 4 * 4;
    };
    with_scale_type<Format>(layout.dtype, [&]<DType kType>(std::integral_constant<DType, kType>) {
#pragma unroll
      for (int i = 0; i < kScales; ++i)
        load_scales<Format, T, kType>(scales_[i], stage.scales[warp.half], entry(i));
    });
    if constexpr (kHasZeros<Format>) {
#pragma unroll
      for (int i = 0; i < kScales; ++i)
        zeros_[i] = *reinterpret_cast<const std::uint32_t*>(stage.zeros[warp.half] + entry(i));
    }
  }

  // Quarter i of one MMA's operand, for a slice of 16 along K.
  [[nodiscard]] __device__ __forceinline__ Two<T> decode(int slice, int mma, int i) const {
    const int group = slice * kFragmentSize / kScaleK;
    const int pair = 2 * slice + i / 2;
    Two<T> zeros{};
    if constexpr (kHasZeros<Format>) zeros = Format::template zeros<T>(zeros_[group], mma);
    const Two<T> values = Format::template decode<T>(words_[pair / kWordPairs].x[2 * mma + i % 2],
                                                     pair % kWordPairs, both(zeros, i % 2));
    return __hmul2_rn(values, both(scales_[group][mma], i % 2));
  }

 private:
  device::OperandFragment<T> words_[kWords];  // a register for each row
  Two<T> scales_[kScales][2];
  std::uint32_t zeros_[kScales];
};

// For x W, where a lane has four of the weight's columns. The codes are the half's part of each
// row, and a transposing ldmatrix pairs those of two rows. Scales and zeros are [group][row].
template <typename Format, typename T>
class ColumnCodes {
  static constexpr int kRows = tile_k_of(Format::kBits);
  static constexpr int kLineBytes = kHalfColumns * Format::kBits / 8;
  static constexpr int kVectors = Format::kBits / 4;  // of 16 bytes, in a warp's 32 columns
  static constexpr bool kFixedScales = requires { Format::kScaleType; };

 public:
  __device__ __forceinline__ ColumnCodes(const WeightStage& stage, const ScaleLayout& layout,
                                         WarpColumns warp, int /*first_k*/)
      : stage_(stage), half_(warp.half) {
    const unsigned lane = device::lane_index();
    const unsigned swizzle = kVectors == 1 ? lane / 2 % 4 : lane % 8;
    const std::uint32_t own = device::shared_address(stage.codes[half_]) + lane * kLineBytes;
#pragma unroll
    for (int i = 0; i < kRows / kRowCodes * kVectors; ++i) {
      const unsigned vector = warp.offset / kRowCodes * kVectors + i % kVectors;
      const auto words = device::ldmatrix_transposed<T>(
          own + i / kVectors * kRowCodes * kLineBytes + (vector ^ swizzle) * 16);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        words_[i / kVectors * 4 + j][i % kVectors] = words.x[j % 2 * 2 + j / 2];
    }

    first_ = layout.group<Format>(warp.half_start, warp.offset) * kRows + lane % 4 * 2;
    // A branch among the MMAs would serialise them. The others wait, to spare registers.
    if constexpr (!kFixedScales) {
      with_scale_type<Format>(layout.dtype, [&]<DType kType>(std::integral_constant<DType, kType>) {
#pragma unroll
        for (int i = 0; i < kRows / 8; ++i)
          load_scales<Format, T, kType>(scales_[i], stage.scales[half_], first_ + 8 * i);
      });
    }
  }

  [[nodiscard]] __device__ __forceinline__ Two<T> decode(int slice, int mma, int i) const {
    const int eight = 2 * slice + i / 2;  // which eight of the rows
    Two<T> scales[1];
    if constexpr (kFixedScales) {
      const int group = mma * kFragmentSize / Format::kGroupSize;
      load_scales<Format, T, Format::kScaleType>(scales, stage_.scales[half_],
                                                 first_ + group * kRows + 8 * eight);
    } else {
      scales[0] = scales_[eight][0];
    }
    Two<T> zeros{};
    if constexpr (kHasZeros<Format>) {
      zeros = Format::template zeros<T>(
          *reinterpret_cast<const std::uint16_t*>(stage_.zeros[half_] + first_ + 8 * eight), 0);
    }
    const Two<T> values =
        kVectors == 1 ? Format::template decode<T>(words_[eight][0], 2 * mma + i % 2, zeros)
                      : Format::template decode<T>(
                            __byte_perm(words_[eight][mma % kVectors], 0, 0x3120), i % 2, zeros);
    return __hmul2_rn(values, scales[0]);
  }

 private:
  const WeightStage& stage_;
  unsigned half_;
  unsigned first_;  // of the lane's scales
  std::uint32_t words_[kRows / 8][kVectors];
  Two<T> scales_[kFixedScales ? 1 : kRows / 8][1];
};

// The first of a lane's columns among its warp's 32, with ColumnCodes. The next is 8 further with 4
// bits, and 1 further with 8; those of the second MMA are 16 further.
__device__ inline int transposed_column(int bits) {
  const int row = device::fragment_row(0);
  return bits == 4 ? row : row % 2 * 8 + row / 2 * 2;
}

}  // namespace merganser::matmul::quantized::sm90
