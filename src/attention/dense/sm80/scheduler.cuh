#pragma once

#include <algorithm>

#include "attention/common/logits.cuh"
#include "attention/dense/problem.h"

// A thread block owns a row block of queries or of keys, its *rows*, and steps through the tiles of
// the other side, its *columns*, that the rows see.
namespace merganser::attention::dense::sm80 {

// A row block of one head, which is a head of keys if the row block is one of keys.
struct TileCoord {
  int head;
  RowBlock row_block;
};

// Which row block each thread block owns. The longest start first, so that the last wave is short.
//
// A *plane* is a head of keys in one batch. Planes go in sections of a few waves of blocks, within
// which row blocks go by length: enough for balance, and few enough for L2 to hold what they read.
class TileScheduler {
 public:
  TileScheduler(const Inputs& inputs, Rows side, int height)
      : side_(side),
        height_(height),
        group_(side == Rows::queries ? inputs.group() : 1),
        planes_(inputs.masks.batches * inputs.kv_heads) {
    constexpr int kBlocksPerSection = 1024;
    const Masks& masks = inputs.masks;
    // A block mask has its own schedule, for row blocks that start at row 0 and follow one list.
    by_mask_ = masks.blocks && !masks.is_packed() &&
               (masks.blocks.heads == 1 || masks.blocks.heads == inputs.kv_heads * group_);
    row_blocks_ = by_mask_ ? masks.blocks.blocks(side) * (kMaskBlock / height)
                           : masks.row_blocks(side, height) / std::max(masks.batches, 1);
    section_planes_ = ceil_div<int>(planes_, std::max(blocks() / kBlocksPerSection, 1U));
  }

  [[nodiscard]] unsigned blocks() const { return 1U * planes_ * group_ * row_blocks_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE TileCoord at(const Inputs& inputs, unsigned block) const {
    const Masks& masks = inputs.masks;
    if (by_mask_) {
      const int parts = kMaskBlock / height_;
      const auto row = masks.blocks.scheduled(side_, static_cast<int>(block / parts), masks.batches,
                                              inputs.kv_heads * group_);
      const int first = row.block * kMaskBlock + static_cast<int>(block % parts) * height_;
      return {row.head,
              {row.batch, first, Range{first, first + height_} & Range{0, masks.length(side_)}}};
    }
    const auto index = static_cast<int>(block / group_);
    const int first_plane = index / row_blocks_ / section_planes_ * section_planes_;
    const int planes = std::min(section_planes_, planes_ - first_plane);
    const int in_section = index - first_plane * row_blocks_;
    const int plane = first_plane + in_section % planes;
    const int rank = in_section / planes;
    // Under a causal mask, the last queries and the first keys have the most work.
    const int row_block = side_ == Rows::queries ? row_blocks_ - 1 - rank : rank;
    return {plane % inputs.kv_heads * group_ + static_cast<int>(block % group_),
            masks.row_block(side_, height_, plane / inputs.kv_heads * row_blocks_ + row_block)};
  }

 private:
  Rows side_;
  int height_;
  int group_;  // heads that own row blocks, in a plane
  int planes_;
  bool by_mask_;
  int row_blocks_;  // of one head in a plane
  int section_planes_;
};

// It lies in shared memory, where it takes no registers from the main loop.
struct WorkTile {
  RowBlock row_block;
  int batch;
  int kv_head;
  Range heads;  // of queries: one, or for a row block of keys all that share them
  Band band;
  Range seen;      // the columns that any row sees
  Range unmasked;  // those in which a tile with no bitmap needs no to_logits
  int start;       // of the first tile, if there is no block mask

  template <Rows kRows>
  __device__ static WorkTile of(const Inputs& inputs, const TileCoord& tile, int height,
                                int width) {
    const auto& [head, row_block] = tile;
    const auto [batch, band] = inputs.masks.sequence(row_block.sequence);
    constexpr bool kOfQueries = kRows == Rows::queries;
    const Band view = kOfQueries ? band : band.transposed();
    const Range seen = view.keys_of(row_block.own);
    // A short row block of keys may hold a query's sole key, which only to_logits treats exactly.
    const bool plain =
        !has_extras(inputs.scoring, inputs.masks) && (kOfQueries || row_block.own.size() == height);
    const int origin = inputs.masks.origin(view.keys, width);
    const int group = inputs.group();
    return {.row_block = row_block,
            .batch = batch,
            .kv_head = kOfQueries ? head / group : head,
            .heads = kOfQueries ? Range{head, head + 1} : Range{head * group, (head + 1) * group},
            .band = band,
            .seen = seen,
            .unmasked = plain ? view.keys_of_all(row_block.own) : Range{},
            .start = seen.empty() ? seen.end : origin + (seen.begin - origin) / width * width};
  }

  // By the whole block. Returns whether the row block has any rows.
  template <Rows kRows>
  __device__ bool assign(const Inputs& inputs, const TileScheduler& scheduler, int height,
                         int width) {
    if (threadIdx.x == 0)
      *this = of<kRows>(inputs, scheduler.at(inputs, blockIdx.x), height, width);
    __syncthreads();
    return !row_block.own.empty();
  }
};

// A tile of columns.
struct Step {
  int head;
  int first;
  int bitmap;
};

// Head by head, in rising order. Empty blocks of a block mask cost nothing.
template <Rows kRows, int kBlockN>
class StepIterator {
 public:
  __device__ StepIterator(const BlockMask& mask, const WorkTile& work)
      : mask_(mask), work_(work), step_{work.heads.begin, 0, BlockMask::kFull} {
    start_head();
    skip_empty();
  }

  [[nodiscard]] __device__ bool done() const { return step_.first >= end_; }
  [[nodiscard]] __device__ Step step() const { return step_; }

  __device__ void advance() {
    step_.first += kBlockN;
    skip_empty();
  }

  [[nodiscard]] __device__ bool needs_logits(const Step& step) const {
    return step.bitmap >= 0 || step.first < work_.unmasked.begin ||
           step.first + kBlockN > work_.unmasked.end;
  }

  // Of the rows that lie so far below the row block's first.
  [[nodiscard]] __device__ ScoreCoord coord(const Step& step, int top) const {
    return {work_.batch, step.head, work_.row_block.first + top, step.first, step.bitmap};
  }

 private:
  __device__ void start_head() {
    if (mask_) {
      entries_ = mask_.list(kRows, work_.batch, step_.head, work_.row_block.first / kMaskBlock);
    } else {
      step_.first = work_.start;
      end_ = work_.seen.end;
    }
  }

  __device__ void start_block(BlockMask::Entry entry) {
    const Range part = work_.seen & Range{entry.block * kMaskBlock, (entry.block + 1) * kMaskBlock};
    step_.first = part.begin & -kBlockN;
    step_.bitmap = entry.bitmap;
    end_ = part.empty() ? 0 : part.end;
  }

  // Moves on to the next run of tiles, if this one is used up.
  __device__ void skip_empty() {
#pragma unroll 1
    while (done()) {
      if (!entries_.empty()) {
        start_block(mask_.entry(kRows, entries_.begin++));
      } else if (kRows == Rows::keys && step_.head + 1 < work_.heads.end) {
        ++step_.head;
        start_head();
      } else {
        break;
      }
    }
  }

  const BlockMask& mask_;
  const WorkTile& work_;
  Step step_;
  int end_ = 0;  // of the run
  Range entries_;
};

// Calls visit(i, fragments[i]...) for each of a warp's one or two rows of fragments, with one copy
// of the code. That is for the rare and long paths, since the rows must change places.
template <typename Visit, int kFragmentsM, int kFragmentsN, typename... Same>
__device__ __forceinline__ void for_each_row(
    Visit&& visit, device::AccFragment (&fragments)[kFragmentsM][kFragmentsN], Same&... more) {
  static_assert(kFragmentsM <= 2);
  const auto swap_rows = [](device::AccFragment(&rows)[kFragmentsM][kFragmentsN]) {
#pragma unroll
    for (int j = 0; j < kFragmentsN; ++j) {
      const device::AccFragment first = rows[0][j];
      rows[0][j] = rows[kFragmentsM - 1][j];
      rows[kFragmentsM - 1][j] = first;
    }
  };
#pragma unroll 1
  for (int i = 0; i < kFragmentsM; ++i) {
    visit(i, fragments[0], more[0]...);
    swap_rows(fragments);
    (swap_rows(more), ...);
  }
}

}  // namespace merganser::attention::dense::sm80
