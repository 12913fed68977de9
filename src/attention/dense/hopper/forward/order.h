#pragma once

#include <algorithm>

#include "attention/dense/problem.h"

namespace merganser::attention::dense::hopper::forward {

// The order in which strips of queries are dealt. Heads go in sections whose keys and values fit in
// L2 together, and within one the last strips go first: under a causal mask they are the longest.
// A block mask brings its own order.
class Order {
 public:
  struct Item {
    int head;
    int strip;
  };

  // `together` neighbouring heads make one item.
  Order(const Inputs& inputs, int height, int together)
      : together_(together),
        heads_(inputs.heads / together),
        strips_(inputs.masks.strips(Rows::queries, height)) {
    const Masks& masks = inputs.masks;
    constexpr std::int64_t kCachedBytes = 32 << 20;
    const std::int64_t head_bytes =
        std::int64_t{2} * std::max(masks.keys, 1) * (inputs.head_size + inputs.value_size);
    const int all_heads = heads_ * masks.batches;
    const auto fitting = std::max<std::int64_t>(kCachedBytes / head_bytes, 1) * inputs.group();
    section_ = static_cast<int>(std::min<std::int64_t>(fitting / together, all_heads));
    // The short section goes first, so that the last has enough work to end evenly.
    first_section_ = (all_heads - 1) % section_ + 1;
    batch_strips_ = strips_ / masks.batches;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int size() const { return heads_ * strips_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE Item operator[](int rank) const {
    const int later = rank - first_section_ * batch_strips_;
    const int section = later < 0 ? first_section_ : section_;
    const int start =
        later < 0 ? 0 : first_section_ + later / (section_ * batch_strips_) * section_;
    const int place = rank - start * batch_strips_;
    const int plane = start + place % section;
    return {plane % heads_ * together_, (plane / heads_ + 1) * batch_strips_ - 1 - place / section};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Item scheduled(const Masks& masks, int rank) const {
    const BlockMask::Row row = masks.blocks.scheduled(Rows::queries, rank, masks.batches, heads_);
    return {row.head * together_, row.batch * batch_strips_ + row.block};
  }

 private:
  int together_;
  int heads_;
  int strips_;
  int batch_strips_;
  int section_;
  int first_section_;
};

}  // namespace merganser::attention::dense::hopper::forward
