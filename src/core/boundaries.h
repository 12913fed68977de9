#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/view.h"

namespace merganser {

// Of every `step`-th boundary of packed sequences from `first` on, whether one falls or lies
// outside the tokens. Every result of such a call is NaN.
MERGANSER_HOST_DEVICE inline bool has_bad_boundary(const View<1>& boundaries, int sequences,
                                                   int tokens, int first = 0, int step = 1) {
  bool found = false;
  for (int index = first; boundaries && index <= sequences; index += step) {
    const std::int64_t token = load_index(boundaries, index);
    const std::int64_t previous = index > 0 ? load_index(boundaries, index - 1) : 0;
    found |= token < previous || token > tokens;
  }
  return found;
}

}  // namespace merganser
