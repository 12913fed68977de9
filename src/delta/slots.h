#pragma once

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"
#include "core/view.h"

namespace merganser::delta {

inline constexpr std::int64_t kNoSlot = -1;

// Which slot of the pool each row reads and writes. Indices of [B] have a stride of 0 over tokens.
struct Slots {
  View<2> read, write;
  View<1> accepted;
  std::int64_t count;
  std::int64_t null_slot;
  int tokens;
  bool writes_every_token;
  bool writes_where_it_reads;  // then the index is loaded only once

  // Where the row's first state is, or kNoSlot if the row is padding.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source(unsigned row) const {
    if (!read) return row;
    unsigned token = 0;
    if (accepted) token = std::clamp<std::int64_t>(load_index(accepted, row), 1, tokens) - 1;
    return live(load_index(read, row, token));
  }

  // Where the state after `token` goes, or kNoSlot.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t destination(unsigned row, int token,
                                                               std::int64_t source) const {
    if (!writes_every_token && token + 1 < tokens) return kNoSlot;
    return writes_where_it_reads ? source : live(load_index(write, row, token));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t live(std::int64_t index) const {
    return index < 0 || index >= count || index == null_slot ? kNoSlot : index;
  }
};

}  // namespace merganser::delta
