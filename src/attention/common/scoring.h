#pragma once

#include <numbers>

#include "attention/common/mask.h"
#include "attention/common/score.h"
#include "core/view.h"

namespace merganser::attention {

// The positive factor that makes a logit of what a tile holds, in natural units and in base 2.
struct LogitUnit {
  float natural;
  float base2;

  MERGANSER_HOST_DEVICE static constexpr LogitUnit of(float natural) {
    return {natural, natural * std::numbers::log2e_v<float>};
  }
  // Of logits that are in base 2 already.
  MERGANSER_HOST_DEVICE static constexpr LogitUnit bit() { return {std::numbers::ln2_v<float>, 1}; }
};

// What the softmax is taken of: score(scale q . k + bias), and the head's sink.
struct Scoring {
  float scale = 1;  // finite, and of any sign
  Score score;
  View<4> bias;   // [B, H, Tq, Tk] in any float dtype, with stride 0 where it is broadcast
  View<1> sinks;  // [H], in any float dtype

  // Whether a logit is a positive multiple of its score, so that the softmax can do the scaling.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_plain() const {
    constexpr float kSmallestScale = 1e-30F;
    return scale > kSmallestScale && score.is_identity() && !bias;
  }

  // Plain scores stay as they are. Others become logits in natural units, where even float32's
  // lowest bias is finite.
  [[nodiscard]] MERGANSER_HOST_DEVICE LogitUnit unit() const {
    return LogitUnit::of(is_plain() ? scale : 1);
  }
};

// Whether every tile needs to_logits, and not only those that are partial or on the band's edge.
MERGANSER_HOST_DEVICE inline bool has_extras(const Scoring& scoring, const Masks& masks) {
  return !scoring.is_plain() || masks.query_segments;
}

}  // namespace merganser::attention
