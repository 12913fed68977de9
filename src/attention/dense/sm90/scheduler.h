#pragma once

#include <algorithm>

#include "attention/dense/problem.h"

namespace merganser::attention::dense::sm90 {

// The order of the work tiles. Heads go in sections whose K and V fit in L2 together, and within
// one the last row blocks go first: under a causal mask they are the longest. A block mask brings
// its own order.
class TileScheduler {
 public:
  struct TileIndex {
    int head;
    int row_block;
  };

  // `heads_per_tile` neighbouring heads make one item.
  TileScheduler(const Inputs& inputs, int height, int heads_per_tile)
      : heads_per_tile_(heads_per_tile),
        heads_(inputs.heads / heads_per_tile),
        row_blocks_(inputs.masks.row_blocks(Rows::queries, height)) {
    const Masks& masks = inputs.masks;
    constexpr std::int64_t kCachedBytes = 32 << 20;
    const std::int64_t head_bytes =
        std::int64_t{2} * std::max(masks.keys, 1) * (inputs.head_size + inputs.value_size);
    const int all_heads = heads_ * masks.batches;
    const auto fitting = std::max<std::int64_t>(kCachedBytes / head_bytes, 1) * inputs.group();
    section_ = static_cast<int>(std::min<std::int64_t>(fitting / heads_per_tile, all_heads));
    // The short section goes first, so that the last has enough work to end evenly.
    first_section_ = (all_heads - 1) % section_ + 1;
    batch_row_blocks_ = row_blocks_ / masks.batches;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int size() const { return heads_ * row_blocks_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE TileIndex operator[](int rank) const {
    const int later = rank - first_section_ * batch_row_blocks_;
    const int section = later < 0 ? first_section_ : section_;
    const int start =
        later < 0 ? 0 : first_section_ + later / (section_ * batch_row_blocks_) * section_;
    const int index = rank - start * batch_row_blocks_;
    const int plane = start + index % section;
    return {plane % heads_ * heads_per_tile_,
            (plane / heads_ + 1) * batch_row_blocks_ - 1 - index / section};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE TileIndex scheduled(const Masks& masks, int rank) const {
    const BlockMask::Row row = masks.blocks.scheduled(Rows::queries, rank, masks.batches, heads_);
    return {row.head * heads_per_tile_, row.batch * batch_row_blocks_ + row.block};
  }

 private:
  int heads_per_tile_;
  int heads_;
  int row_blocks_;
  int batch_row_blocks_;
  int section_;
  int first_section_;
};

}  // namespace merganser::attention::dense::sm90
