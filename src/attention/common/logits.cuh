#pragma once

#include <cmath>
#include <cstdint>

#include "attention/common/mask.h"
#include "attention/common/scoring.h"
#include "attention/common/softmax.cuh"
#include "device/convert.cuh"
#include "device/fragment.cuh"

// From scores to logits: scale, bias, Score and masks, on a warp's row of accumulator fragments.
// Masks and a bias of -inf select, so a hidden score may be anything. All branches are uniform over
// the thread block.
namespace merganser::attention {

// Where a warp's scores lie in the score matrix. With Rows::keys, rows are keys and columns are
// queries.
struct ScoreCoord {
  int batch;
  int head;  // of the queries
  int first_row;
  int first_column;
  int bitmap = BlockMask::kFull;
  bool inside_band = false;  // if that is known
};

template <int kFragments, typename Change>
__device__ __forceinline__ void transform_elements(device::AccFragment (&fragments)[kFragments],
                                                   Change&& change) {
#pragma unroll
  for (int t = 0; t < kFragments; ++t) {
    // `offset` is known at compile time: the distance from the lane's first column.
    fragments[t] = device::AccFragment::from([&](int half, int slot) {
      return change(fragments[t](half, slot), half,
                    t * device::kFragmentSize + device::slot_offset(slot));
    });
  }
}

template <int kFragments>
__device__ __forceinline__ void scale_scores(device::AccFragment (&fragments)[kFragments],
                                             float factor) {
  // Not fused with what follows, so that the forward and backward passes round alike.
  transform_elements(fragments, [&](float score, int, int) { return __fmul_rn(score, factor); });
}

// index_of(half, offset) is an element's ScoreIndex. With kKeepsHidden, the -inf of a bias stays.
template <bool kKeepsHidden = false, int kFragments, typename IndexOf>
__device__ __forceinline__ void apply_score(device::AccFragment (&fragments)[kFragments],
                                            const Score& score, IndexOf&& index_of) {
  score.for_each_function([&](auto function) {
    transform_elements(fragments, [&](float x, int half, int offset) {
      const float logit = function(x, index_of(half, offset));
      return kKeepsHidden && x == -INFINITY ? x : logit;
    });
  });
}

// Positions outside the operands, on either side, read the last one and are masked afterwards.
__device__ inline int inside(int position, int last) {
  return static_cast<int>(min(static_cast<unsigned>(position), static_cast<unsigned>(last)));
}

template <Rows kRows, int kFragments>
__device__ __forceinline__ void add_bias(device::AccFragment (&fragments)[kFragments],
                                         const View<4>& bias, const Masks& masks,
                                         const ScoreCoord& coord) {
  constexpr int kRowAxis = kRows == Rows::queries ? 2 : 3;
  const int last_row = masks.length(kRows) - 1;
  const int last_column = masks.length(other(kRows)) - 1;
  std::int64_t starts[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(coord.first_row + device::fragment_row(half), last_row);
    starts[half] = bias.offset(coord.batch, coord.head) + row * bias.stride[kRowAxis];
  }
  const int first = coord.first_column + device::fragment_column(0);
  // A branch on the dtype for each fragment: its loads overlap, and no more than those hold
  // registers.
#pragma unroll
  for (int t = 0; t < kFragments; ++t) {
    device::dispatch_float(bias.dtype, [&]<typename T>(std::type_identity<T>) {
      fragments[t] = device::AccFragment::from([&](int half, int slot) {
        const unsigned column =
            inside(first + t * device::kFragmentSize + device::slot_offset(slot), last_column);
        const T* row = static_cast<const T*>(bias.data) + starts[half];
        const auto term = static_cast<float>(__ldg(row + column * bias.stride[5 - kRowAxis]));
        return term == -INFINITY ? term : fragments[t](half, slot) + term;
      });
    });
    device::pin(fragments[t]);
  }
}

// x if the bit is set, and otherwise -inf. With kPtx the compiler cannot move the test away from
// the select, and only then does ptxas always test several bits in one instruction (R2P).
template <bool kPtx>
__device__ __forceinline__ float keep_if(unsigned bits, unsigned bit, float x) {
  if constexpr (kPtx) {
    asm("{ .reg .pred p; .reg .b32 set; and.b32 set, %1, %2; setp.eq.b32 p, set, 0;"
        "selp.f32 %0, 0fFF800000, %0, p; }"
        : "+f"(x)
        : "r"(bits), "r"(bit));
    return x;
  } else {
    return (bits & bit) != 0 ? x : -INFINITY;
  }
}

// Keeps, in each of a lane's rows, the columns of its range.
template <bool kPtx = false, int kFragments>
__device__ __forceinline__ void keep_ranges(device::AccFragment (&fragments)[kFragments],
                                            const Range (&kept)[2], int first_column) {
  static_assert(kFragments <= 8);
  // A bit for each of a lane's elements, which come two in every eight columns. Testing bits takes
  // a third of the instructions that comparing columns would.
  const auto bits_before = [&](int column) {
    const unsigned distance = max(column - first_column - device::fragment_column(0), 0);
    return __funnelshift_lc(~0U, 0, distance / 8 * 2 + min(distance % 8, 2U));
  };
  const unsigned bits[2] = {bits_before(kept[0].end) & ~bits_before(kept[0].begin),
                            bits_before(kept[1].end) & ~bits_before(kept[1].begin)};
  transform_elements(fragments, [&](float x, int half, int offset) {
    return keep_if<kPtx>(bits[half], 1U << (offset / 8 * 2 + offset % 2), x);
  });
}

template <Rows kRows, bool kPtx = false, int kFragments>
__device__ __forceinline__ void apply_band(device::AccFragment (&fragments)[kFragments],
                                           const Band& band, const ScoreCoord& coord) {
  const Band seen = kRows == Rows::queries ? band : band.transposed();
  const Range kept[2] = {seen.keys_of(coord.first_row + device::fragment_row(0)),
                         seen.keys_of(coord.first_row + device::fragment_row(1))};
  keep_ranges<kPtx>(fragments, kept, coord.first_column);
}

// A bit for each element of a lane: bit `offset` of its half. It can be loaded long before the
// scores are there.
template <int kFragments>
struct LaneBits {
  static constexpr int kWords = ceil_div(kFragments, 2);

  std::uint32_t words[2][kWords];

  // The scores lie within one block of the mask, and start at a multiple of 32 columns, or of 16 if
  // they are one fragment.
  template <Rows kRows>
  __device__ __forceinline__ static LaneBits of_bitmap(const BlockMask& mask,
                                                       const ScoreCoord& coord) {
    LaneBits bits;
    const int shift = (coord.first_column & 31) + device::fragment_column(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t* row =
          mask.bits(kRows, coord.bitmap, coord.first_row + device::fragment_row(half));
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const int word = ((coord.first_column >> 5) + w) & (kBitmapRowWords - 1);
        bits.words[half][w] = __ldg(row + word) >> shift;
      }
    }
    return bits;
  }

  template <Rows kRows>
  __device__ __forceinline__ static LaneBits of_segments(const Masks& masks,
                                                         const ScoreCoord& coord) {
    const auto id = [&](Rows side, int position) {
      return masks.segment(side, coord.batch, inside(position, masks.length(side) - 1));
    };
    const std::int64_t own[2] = {id(kRows, coord.first_row + device::fragment_row(0)),
                                 id(kRows, coord.first_row + device::fragment_row(1))};
    LaneBits bits{};
    // Rolled, so that few loads are held in registers at once.
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int bit = i / 2 * 8 + i % 2;
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const std::int64_t theirs =
            id(other(kRows), coord.first_column + device::fragment_column(0) + 32 * w + bit);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          bits.words[half][w] |= std::uint32_t{theirs == own[half]} << bit;
      }
    }
    return bits;
  }

  template <bool kPtx>
  __device__ __forceinline__ void apply(device::AccFragment (&fragments)[kFragments]) const {
    transform_elements(fragments, [&](float x, int half, int offset) {
      return keep_if<kPtx>(words[half][offset / 32], 1U << offset % 32, x);
    });
  }
};

// All of the above, which leaves logits in scoring.unit(). Without kExtras, has_extras must be
// false, and the code is much shorter.
template <Rows kRows, bool kExtras = true, bool kPtx = false, int kFragments>
__device__ __forceinline__ void to_logits(device::AccFragment (&fragments)[kFragments],
                                          const Scoring& scoring, const Masks& masks,
                                          const Band& band, const ScoreCoord& coord) {
  if (kExtras && !scoring.is_plain()) {
    scale_scores(fragments, scoring.scale);
    if (scoring.bias) add_bias<kRows>(fragments, scoring.bias, masks, coord);
    apply_score<true>(fragments, scoring.score, [&](int half, int offset) {
      const int row = coord.first_row + device::fragment_row(half);
      const int column = coord.first_column + device::fragment_column(0) + offset;
      return ScoreIndex{coord.head, kRows == Rows::queries ? masks.distance(band, row, column)
                                                           : masks.distance(band, column, row)};
    });
  }
  if (!coord.inside_band) apply_band<kRows, kPtx>(fragments, band, coord);
  using Bits = LaneBits<kFragments>;
  if (coord.bitmap >= 0)
    Bits::template of_bitmap<kRows>(masks.blocks, coord).template apply<kPtx>(fragments);
  if (kExtras && masks.query_segments)
    Bits::template of_segments<kRows>(masks, coord).template apply<kPtx>(fragments);
}

// What OnlineSoftmax::finish takes. Rows outside every sequence have no sink.
__device__ inline float sink_of(const Scoring& scoring, const Band& band, int head) {
  return scoring.sinks && !band.is_padding() ? device::load_float(scoring.sinks, head) : -INFINITY;
}

}  // namespace merganser::attention
