#pragma once

#include <algorithm>

#include "attention/common/band.h"
#include "attention/common/batch.h"
#include "attention/common/cache_format.h"
#include "attention/common/scoring.h"
#include "core/divisor.h"
#include "core/host_device.h"
#include "core/view.h"
#include "merganser/context.h"

namespace merganser::attention::paged {

// The sizes that a GPU takes.
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kLatentKeySize = 576;
inline constexpr int kLatentValueSize = 512;

struct MissingKey;

// A checked call of paged_attention or mla_attention, as every tier takes it. Latent attention has
// one key head, and its v_cache is the first value_size channels of its k_cache, whose rows are
// ScaledRows if it is uint8.
struct Problem : Batch {
  View<4> q;                 // [B, Tq, H, D], or [1, total, H, D] with cu_seqlens_q
  View<4> k_cache, v_cache;  // [pages, page_size, HK, D or DV]
  View<1> sinks;             // optional
  View<4> out;               // [B, Tq, H, DV], the dtype of q
  View<3> lse;               // [B, Tq, H], float32, optional

  int heads;
  int key_heads;
  int group;  // query heads for each key head
  int key_size;
  int value_size;
  int window;  // a query sees so many keys before its own; kMaxCount if there is no window
  int window_right = 0;  // and so many after it
  Divisor by_group;

  float scale;  // with a k_scale that the host knows
  Score score;
  Scale k_scale;  // 1, unless it is on the device
  Scale v_scale;
  bool batch_invariant;
  LogitUnit unit;  // scoring().unit(), which kernels thus need no registers for
  const MissingKey* missing_key = nullptr;  // see gather.cuh

  void set_scale(float factor) {
    scale = factor;
    unit = scoring().unit();
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Scoring scoring() const {
    return {.scale = scale, .score = score, .bias = {}, .sinks = {}};
  }

  [[nodiscard]] bool empty() const { return tokens == 0 || heads == 0 || entries() == 0; }

  // The keys that any query from `first` to `last`, inclusive, sees.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range visible(const Request& request, int first,
                                                    int last) const {
    const int unseen = std::max(request.queries - 1 - last - window_right, 0);
    return {std::max(request.position(first) - window, 0), std::max(request.keys - unseen, 0)};
  }

  // Tokens outside every request have no sink.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_sinks(const Request& request) const {
    return sinks && request.index < requests;
  }
};

// None of these is called with an empty problem.
void run_on_cpu(const Problem& problem, const Context& context);

namespace sm80 {
void run(const Problem& problem, const Context& context);
}  // namespace sm80

namespace sm90 {
void run(const Problem& problem, const Context& context);
}  // namespace sm90

}  // namespace merganser::attention::paged
