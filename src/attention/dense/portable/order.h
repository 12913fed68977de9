#pragma once

#include <algorithm>

#include "attention/dense/problem.h"

namespace merganser::attention::dense::portable {

// A strip of one head, which is a head of keys if the strip is one of keys.
struct Assignment {
  int head;
  Strip strip;
};

// Which strip each block owns. The longest start first, so that the card's last wave is short.
//
// A *plane* is a head of keys in one batch. Planes go in sections of a few waves of blocks, within
// which strips go by length: enough for balance, and few enough for L2 to hold what they read.
class Order {
 public:
  Order(const Inputs& inputs, Rows side, int height)
      : side_(side),
        height_(height),
        group_(side == Rows::queries ? inputs.group() : 1),
        planes_(inputs.masks.batches * inputs.kv_heads) {
    constexpr int kBlocksPerSection = 1024;
    const Masks& masks = inputs.masks;
    // A block mask has its own schedule, for strips that start at row 0 and follow one list.
    by_mask_ = masks.blocks && !masks.is_packed() &&
               (masks.blocks.heads == 1 || masks.blocks.heads == inputs.kv_heads * group_);
    strips_ = by_mask_ ? masks.blocks.blocks(side) * (kMaskBlock / height)
                       : masks.strips(side, height) / std::max(masks.batches, 1);
    section_planes_ = ceil_div<int>(planes_, std::max(blocks() / kBlocksPerSection, 1U));
  }

  [[nodiscard]] unsigned blocks() const { return 1U * planes_ * group_ * strips_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE Assignment at(const Inputs& inputs, unsigned block) const {
    const Masks& masks = inputs.masks;
    if (by_mask_) {
      const int parts = kMaskBlock / height_;
      const auto row = masks.blocks.scheduled(side_, static_cast<int>(block / parts), masks.batches,
                                              inputs.kv_heads * group_);
      const int first = row.block * kMaskBlock + static_cast<int>(block % parts) * height_;
      return {row.head,
              {row.batch, first, Range{first, first + height_} & Range{0, masks.length(side_)}}};
    }
    const auto slot = static_cast<int>(block / group_);
    const int first_plane = slot / strips_ / section_planes_ * section_planes_;
    const int planes = std::min(section_planes_, planes_ - first_plane);
    const int in_section = slot - first_plane * strips_;
    const int plane = first_plane + in_section % planes;
    const int rank = in_section / planes;
    // Under a causal mask, the last queries and the first keys have the most work.
    const int strip = side_ == Rows::queries ? strips_ - 1 - rank : rank;
    return {plane % inputs.kv_heads * group_ + static_cast<int>(block % group_),
            masks.strip(side_, height_, plane / inputs.kv_heads * strips_ + strip)};
  }

 private:
  Rows side_;
  int height_;
  int group_;  // heads that own strips, in a plane
  int planes_;
  bool by_mask_;
  int strips_;  // of one head in a plane
  int section_planes_;
};

}  // namespace merganser::attention::dense::portable
