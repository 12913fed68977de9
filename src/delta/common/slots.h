#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/view.h"

namespace merganser::delta {

inline constexpr std::int64_t kNoSlot = -1;

// The last token that was accepted. For a count out of range the column is the first, which tells
// whether the row is padding.
struct Accepted {
  int column = 0;
  bool in_range = true;
};

// Where a row's tokens lie: its index along the batch axis, and how many it has.
struct RowSpan {
  int origin;
  int length;
};

// Which slot of the pool each row reads and writes. Indices of [B] have a stride of 0 over columns.
// It is a SlotUses; see slot_faults.h.
struct Slots {
  static constexpr bool kWritesInOrder = true;

  View<2> read, write;  // `write` is `read` unless the call has write_indices
  View<1> accepted;
  std::int64_t count;
  std::int64_t null_slot;
  int rows;
  int tokens;
  int most_accepted;
  bool writes_every_token;
  bool writes_where_it_reads;  // then the index is loaded only once
  bool needs_first_column;     // a fused step has its convolution's history there

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t live(std::int64_t index) const {
    return index < 0 || index >= count || index == null_slot ? kNoSlot : index;
  }

  // What state_indices names, or kNoSlot.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t slot(unsigned row, unsigned column = 0) const {
    return read ? live(load_index(read, row, column)) : row;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Accepted last_accepted(unsigned row) const {
    if (!accepted) return {};
    const std::int64_t number = load_index(accepted, row);
    const bool in_range = number >= 1 && number <= most_accepted;
    return {.column = in_range ? static_cast<int>(number) - 1 : 0, .in_range = in_range};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool accepted_in_range(unsigned row) const {
    return last_accepted(row).in_range;
  }

  // Where the row's first state is, or kNoSlot if the row is padding.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source(unsigned row) const {
    if (needs_first_column && slot(row) == kNoSlot) return kNoSlot;
    return slot(row, last_accepted(row).column);
  }

  // Where the state after `token` goes, or kNoSlot.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t destination(unsigned row, int token,
                                                               std::int64_t source) const {
    if (!writes_every_token && token + 1 < tokens) return kNoSlot;
    return writes_where_it_reads ? source : live(load_index(write, row, token));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int writes_per_row() const {
    return writes_every_token ? tokens : 1;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t written(unsigned row, int column) const {
    if (source(row) == kNoSlot) return kNoSlot;
    return write ? live(load_index(write, row, column)) : row;
  }

  [[nodiscard]] bool can_conflict() const { return write && rows > 1; }
};

}  // namespace merganser::delta
