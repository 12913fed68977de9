#pragma once

#include "attention/dense/portable/order.h"
#include "attention/logits.cuh"

// A block owns a strip of queries or of keys, its *rows*, and walks through the tiles of the other
// side, its *columns*, that the rows see.
namespace merganser::attention::dense::portable {

// It lies in shared memory, where it takes no registers from the main loop.
struct Work {
  Strip strip;
  int batch;
  int kv_head;
  Range heads;  // of queries: one, or for a strip of keys all that share them
  Band band;
  Range seen;      // the columns that any row sees
  Range unmasked;  // those in which a tile with no bitmap needs no to_logits
  int start;       // of the first tile, if there is no block mask

  template <Rows kRows>
  __device__ static Work of(const Inputs& inputs, const Assignment& assignment, int height,
                            int width) {
    const auto& [head, strip] = assignment;
    const auto [batch, band] = inputs.masks.sequence(strip.sequence);
    constexpr bool kOfQueries = kRows == Rows::queries;
    const Band view = kOfQueries ? band : band.transposed();
    const Range seen = view.keys_of(strip.own);
    // A short strip of keys may hold a query's sole key, which only to_logits treats exactly.
    const bool plain =
        !has_extras(inputs.scoring, inputs.masks) && (kOfQueries || strip.own.size() == height);
    const int origin = inputs.masks.origin(view.keys, width);
    const int group = inputs.group();
    return {.strip = strip,
            .batch = batch,
            .kv_head = kOfQueries ? head / group : head,
            .heads = kOfQueries ? Range{head, head + 1} : Range{head * group, (head + 1) * group},
            .band = band,
            .seen = seen,
            .unmasked = plain ? view.keys_of_all(strip.own) : Range{},
            .start = seen.empty() ? seen.end : origin + (seen.begin - origin) / width * width};
  }

  // By the whole block. Returns whether the strip has any rows.
  template <Rows kRows>
  __device__ bool assign(const Inputs& inputs, const Order& order, int height, int width) {
    if (threadIdx.x == 0) *this = of<kRows>(inputs, order.at(inputs, blockIdx.x), height, width);
    __syncthreads();
    return !strip.own.empty();
  }
};

// A tile of columns.
struct Step {
  int head;
  int first;
  int bitmap;
};

// Head by head, in rising order. Empty blocks of a block mask cost nothing.
template <Rows kRows, int kWidth>
class Walk {
 public:
  __device__ Walk(const BlockMask& mask, const Work& work)
      : mask_(mask), work_(work), step_{work.heads.begin, 0, BlockMask::kFull} {
    start_head();
    settle();
  }

  [[nodiscard]] __device__ bool done() const { return step_.first >= end_; }
  [[nodiscard]] __device__ Step step() const { return step_; }

  __device__ void advance() {
    step_.first += kWidth;
    settle();
  }

  [[nodiscard]] __device__ bool needs_logits(const Step& step) const {
    return step.bitmap >= 0 || step.first < work_.unmasked.begin ||
           step.first + kWidth > work_.unmasked.end;
  }

  // Of the rows that lie so far below the strip's first.
  [[nodiscard]] __device__ Patch patch(const Step& step, int top) const {
    return {work_.batch, step.head, work_.strip.first + top, step.first, step.bitmap};
  }

 private:
  __device__ void start_head() {
    if (mask_) {
      entries_ = mask_.list(kRows, work_.batch, step_.head, work_.strip.first / kMaskBlock);
    } else {
      step_.first = work_.start;
      end_ = work_.seen.end;
    }
  }

  __device__ void start_block(BlockMask::Entry entry) {
    const Range part = work_.seen & Range{entry.block * kMaskBlock, (entry.block + 1) * kMaskBlock};
    step_.first = part.begin & -kWidth;
    step_.bitmap = entry.bitmap;
    end_ = part.empty() ? 0 : part.end;
  }

  // Moves on to the next run of tiles, if this one is used up.
  __device__ void settle() {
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
  const Work& work_;
  Step step_;
  int end_ = 0;  // of the run
  Range entries_;
};

// Calls visit(i, tiles[i]...) for each of a warp's one or two rows of tiles, with one copy of the
// code. That is for the rare and long paths, since the rows must change places.
template <typename Visit, int kDown, int kAcross, typename... Same>
__device__ __forceinline__ void for_each_row(Visit&& visit, device::Tile (&tiles)[kDown][kAcross],
                                             Same&... more) {
  static_assert(kDown <= 2);
  const auto swap_rows = [](device::Tile(&rows)[kDown][kAcross]) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const device::Tile first = rows[0][j];
      rows[0][j] = rows[kDown - 1][j];
      rows[kDown - 1][j] = first;
    }
  };
#pragma unroll 1
  for (int i = 0; i < kDown; ++i) {
    visit(i, tiles[0], more[0]...);
    swap_rows(tiles);
    (swap_rows(more), ...);
  }
}

}  // namespace merganser::attention::dense::portable
