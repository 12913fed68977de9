#pragma once

#include <cstdint>

#include "delta/common/ragged.h"
#include "delta/common/slots.h"

namespace merganser::delta {

// One checkpoint for each sequence, after any number of its tokens.
struct OffsetCheckpoints {
  View<1> indices;
  View<1> offsets;
  bool wanted = false;  // a workspace query has no pointers to tell by
};

// The slots of a prefill with such checkpoints, or none. It is a SlotUses; see slot_faults.h.
struct PrefillSlots {
  static constexpr bool kWritesInOrder = false;

  Slots slots;
  OffsetCheckpoints checkpoints;
  Packing packing;  // whose `tokens` are each sequence's, if they are not packed
  int rows;
  std::int64_t count;

  [[nodiscard]] MERGANSER_HOST_DEVICE Interval tokens(int sequence) const {
    if (!packing.packed) return {0, packing.tokens};
    const RowSpan span = packing.span(sequence);
    return {span.origin, span.origin + span.length};
  }

  // Each of these three may be kNoSlot.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source(int sequence) const {
    return slots.slot(sequence);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t last(int sequence) const {
    return slots.destination(sequence, 0, source(sequence));
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t checkpoint(int sequence) const {
    if (!checkpoints.wanted) return kNoSlot;
    const auto [begin, end] = tokens(sequence);
    const std::int64_t position = load_index(checkpoints.offsets, sequence);
    const std::int64_t slot = slots.live(load_index(checkpoints.indices, sequence));
    if (position < 0 || position > end - begin) return kNoSlot;
    return position == end - begin && slot == last(sequence) ? kNoSlot : slot;  // the same state
  }

  // Of a sequence that has a checkpoint.
  [[nodiscard]] MERGANSER_HOST_DEVICE int offset(int sequence) const {
    return static_cast<int>(load_index(checkpoints.offsets, sequence));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int writes_per_row() const {
    return checkpoints.wanted ? 2 : 1;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t written(int sequence, int column) const {
    return column == 0 ? last(sequence) : checkpoint(sequence);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE static bool accepted_in_range(int /*sequence*/) {
    return true;
  }

  // Whether every `step`-th sequence from `first` on makes this one faulty, by a slot that it
  // writes or by a bad boundary. The threads of a block share the search.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_faulty(int sequence, int first, int step) const {
    bool found = packing.has_bad_boundary(first, step);
    if (!slots.read && !slots.write && !checkpoints.wanted) return found;
    const std::int64_t own[] = {source(sequence), last(sequence), checkpoint(sequence)};
    const auto is_own = [&](std::int64_t slot) {
      return slot != kNoSlot && (slot == own[0] || slot == own[1] || slot == own[2]);
    };
    found |= own[1] != kNoSlot && own[1] == own[2];
    for (int other = first; other < rows; other += step)
      found |= other != sequence && (is_own(last(other)) || is_own(checkpoint(other)));
    return found;
  }
};

}  // namespace merganser::delta
