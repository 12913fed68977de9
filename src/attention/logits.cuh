#pragma once

#include <cmath>
#include <cstdint>

#include "attention/mask.h"
#include "attention/scoring.h"
#include "attention/softmax.cuh"
#include "device/convert.cuh"
#include "device/tile.cuh"

// From scores to logits: scale, bias, softcap and masks, on a row of Tiles. Masks and a bias of
// -inf select, so a hidden score may be anything. All branches depend only on what a whole thread
// block shares.
namespace merganser::attention {

// Where a warp's row of Tiles lies. With Rows::keys, rows are keys and columns are queries.
struct Patch {
  int batch;
  int head;  // of the queries
  int first_row;
  int first_column;
  int bitmap = BlockMask::kFull;
};

template <int kTiles, typename Change>
__device__ __forceinline__ void change_each(device::Tile (&tiles)[kTiles], Change&& change) {
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    // `offset` is known at compile time: the distance from the lane's first column.
    tiles[t] = device::Tile::from([&](int half, int slot) {
      return change(tiles[t](half, slot), half, t * device::kTile + device::slot_offset(slot));
    });
  }
}

template <int kTiles>
__device__ __forceinline__ void scale_scores(device::Tile (&tiles)[kTiles], float factor) {
  // Not fused with what follows, so that the forward and backward passes round alike.
  change_each(tiles, [&](float score, int, int) { return __fmul_rn(score, factor); });
}

// softcap tanh(x / softcap). With kKeepsHidden, the -inf of a bias stays.
template <bool kKeepsHidden = false, int kTiles>
__device__ __forceinline__ void apply_softcap(device::Tile (&tiles)[kTiles], float softcap) {
  const float inverse = device::fast_reciprocal(softcap);
  change_each(tiles, [&](float x, int, int) {
    const float capped = __fmul_rn(device::fast_tanh(x * inverse), softcap);
    return kKeepsHidden && x == -INFINITY ? x : capped;
  });
}

// Positions outside the operands, on either side, read the last one and are masked afterwards.
__device__ inline int inside(int position, int last) {
  return static_cast<int>(min(static_cast<unsigned>(position), static_cast<unsigned>(last)));
}

template <Rows kRows, int kTiles>
__device__ __forceinline__ void add_bias(device::Tile (&tiles)[kTiles], const View<4>& bias,
                                         const Masks& masks, const Patch& patch) {
  constexpr int kRowAxis = kRows == Rows::queries ? 2 : 3;
  const int last_row = masks.length(kRows) - 1;
  const int last_column = masks.length(other(kRows)) - 1;
  std::int64_t starts[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(patch.first_row + device::tile_row(half), last_row);
    starts[half] = bias.offset(patch.batch, patch.head) + row * bias.stride[kRowAxis];
  }
  const int first = patch.first_column + device::tile_column(0);
  // A branch on the dtype for each tile: its loads overlap, and no more than those hold registers.
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    device::dispatch_float(bias.dtype, [&]<typename T>(std::type_identity<T>) {
      tiles[t] = device::Tile::from([&](int half, int slot) {
        const unsigned column =
            inside(first + t * device::kTile + device::slot_offset(slot), last_column);
        const T* row = static_cast<const T*>(bias.data) + starts[half];
        const auto term = static_cast<float>(__ldg(row + column * bias.stride[5 - kRowAxis]));
        return term == -INFINITY ? term : tiles[t](half, slot) + term;
      });
    });
    device::pin(tiles[t]);
  }
}

// Keeps, in each of a lane's rows, the columns of its range.
template <int kTiles>
__device__ __forceinline__ void keep_ranges(device::Tile (&tiles)[kTiles], const Range (&kept)[2],
                                            int first_column) {
  static_assert(kTiles <= 8);
  // A bit for each of a lane's elements, which come two in every eight columns. Testing bits takes
  // a third of the instructions that comparing columns would.
  const auto bits_before = [&](int column) {
    const unsigned distance = max(column - first_column - device::tile_column(0), 0);
    return __funnelshift_lc(~0U, 0, distance / 8 * 2 + min(distance % 8, 2U));
  };
  const unsigned bits[2] = {bits_before(kept[0].end) & ~bits_before(kept[0].begin),
                            bits_before(kept[1].end) & ~bits_before(kept[1].begin)};
  change_each(tiles, [&](float x, int half, int offset) {
    return (bits[half] & 1U << (offset / 8 * 2 + offset % 2)) != 0 ? x : -INFINITY;
  });
}

template <Rows kRows, int kTiles>
__device__ __forceinline__ void apply_band(device::Tile (&tiles)[kTiles], const Band& band,
                                           const Patch& patch) {
  const Band seen = kRows == Rows::queries ? band : band.transposed();
  const Range kept[2] = {seen.keys_of(patch.first_row + device::tile_row(0)),
                         seen.keys_of(patch.first_row + device::tile_row(1))};
  keep_ranges(tiles, kept, patch.first_column);
}

// A bit for each element of a lane: bit `offset` of its half. It can be loaded long before the
// scores are there.
template <int kTiles>
struct LaneBits {
  static constexpr int kWords = ceil_div(kTiles, 2);

  std::uint32_t words[2][kWords];

  // The patch lies within one block, and starts at a multiple of 32 columns, or of 16 if it is
  // one Tile.
  template <Rows kRows>
  __device__ __forceinline__ static LaneBits of_bitmap(const BlockMask& mask, const Patch& patch) {
    LaneBits bits;
    const int shift = (patch.first_column & 31) + device::tile_column(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t* row =
          mask.bits(kRows, patch.bitmap, patch.first_row + device::tile_row(half));
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const int word = ((patch.first_column >> 5) + w) & (kBitmapRowWords - 1);
        bits.words[half][w] = __ldg(row + word) >> shift;
      }
    }
    return bits;
  }

  template <Rows kRows>
  __device__ __forceinline__ static LaneBits of_segments(const Masks& masks, const Patch& patch) {
    const auto id = [&](Rows side, int position) {
      return masks.segment(side, patch.batch, inside(position, masks.length(side) - 1));
    };
    const std::int64_t own[2] = {id(kRows, patch.first_row + device::tile_row(0)),
                                 id(kRows, patch.first_row + device::tile_row(1))};
    LaneBits bits{};
    // Rolled, so that few loads are held in registers at once.
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int bit = i / 2 * 8 + i % 2;
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const std::int64_t theirs =
            id(other(kRows), patch.first_column + device::tile_column(0) + 32 * w + bit);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          bits.words[half][w] |= std::uint32_t{theirs == own[half]} << bit;
      }
    }
    return bits;
  }

  __device__ __forceinline__ void apply(device::Tile (&tiles)[kTiles]) const {
    change_each(tiles, [&](float x, int half, int offset) {
      return (words[half][offset / 32] & (1U << offset % 32)) != 0 ? x : -INFINITY;
    });
  }
};

// All of the above, which leaves logits in scoring.unit(). Without kExtras, has_extras must be
// false, and the code is much shorter.
template <Rows kRows, bool kExtras = true, int kTiles>
__device__ __forceinline__ void to_logits(device::Tile (&tiles)[kTiles], const Scoring& scoring,
                                          const Masks& masks, const Band& band,
                                          const Patch& patch) {
  if (kExtras && !scoring.is_plain()) {
    scale_scores(tiles, scoring.scale);
    if (scoring.bias) add_bias<kRows>(tiles, scoring.bias, masks, patch);
    if (scoring.softcap > 0) apply_softcap<true>(tiles, scoring.softcap);
  }
  apply_band<kRows>(tiles, band, patch);
  using Bits = LaneBits<kTiles>;
  if (patch.bitmap >= 0) Bits::template of_bitmap<kRows>(masks.blocks, patch).apply(tiles);
  if (kExtras && masks.query_segments) Bits::template of_segments<kRows>(masks, patch).apply(tiles);
}

// What OnlineSoftmax::finish takes. Rows outside every sequence have no sink.
__device__ inline float sink_of(const Scoring& scoring, const Band& band, int head) {
  return scoring.sinks && !band.is_padding() ? device::load_float(scoring.sinks, head) : -INFINITY;
}

}  // namespace merganser::attention
