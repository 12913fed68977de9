#pragma once

#include "attention/append/problem.h"
#include "rotary/rotation.h"

namespace merganser::attention::qk_rotary {

inline constexpr int kMaxHeadSize = 512;  // on a GPU, where a warp holds a head

// The keys, the values or the queries.
struct Part {
  View<4> from;               // [B, T, heads, size]
  View<4> to;                 // the same, or a cache
  View<1> weight;             // of the norm, if there is one
  rotary::Rotation rotation;  // of no channels, for the values
  int heads = 0;              // 0 for values that are not there
  bool cached = false;
  Scale scale{};
};

struct Problem {
  static constexpr int kKeys = 0, kValues = 1, kQueries = 2, kParts = 3;

  Part parts[kParts];
  append::SlotMapping mapping;
  int tokens = 0;  // of all batches
  Divisor by_tokens = Divisor();
  float eps = 0;
  float weight_offset = 0;
};

void run_on_cpu(const Problem& problem, const Context& context);
void run_on_gpu(const Problem& problem, const Context& context);

}  // namespace merganser::attention::qk_rotary
