#pragma once

#include "attention/mask.h"
#include "core/view.h"

namespace merganser::attention {

// What the softmax is taken of: softcap(scale q . k + bias), and the head's sink.
struct Scoring {
  float scale = 1;    // finite, and of any sign
  float softcap = 0;  // 0 for none
  View<4> bias;       // [B, H, Tq, Tk] in any float dtype, with stride 0 where it is broadcast
  View<1> sinks;      // [H], in any float dtype

  // Whether a logit is a positive multiple of its score, so that the softmax can do the scaling.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_plain() const {
    constexpr float kSmallestScale = 1e-30F;
    return scale > kSmallestScale && softcap == 0 && !bias;
  }
};

// Whether every tile needs to_logits, and not only those that are partial or on the band's edge.
MERGANSER_HOST_DEVICE inline bool has_extras(const Scoring& scoring, const Masks& masks) {
  return !scoring.is_plain() || masks.query_segments;
}

}  // namespace merganser::attention
