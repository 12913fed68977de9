#pragma once

#include "delta/common/slot_faults.h"
#include "delta/kda/problem.h"

// A prefill's use of its pool, in the terms of slot_faults.h. A row is a sequence.
namespace merganser::delta::kda {

// A sequence writes its last state, and then its checkpoints.
struct SequenceSlots {
  static constexpr bool kWritesInOrder =
      false;  // the segments of a cut sequence execute side by side

  const KdaProblem& problem;
  int rows;
  std::int64_t count;

  [[nodiscard]] MERGANSER_HOST_DEVICE int writes_per_row() const {
    return 1 + problem.checkpoints.count;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE static bool accepted_in_range(int /*sequence*/) {
    return true;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source(int sequence) const {
    return problem.initial_slot(sequence);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t written(int sequence, int column) const {
    const std::int64_t last = problem.final_slot(sequence);
    if (column == 0) return last;
    const int length = problem.range(sequence).length;
    const std::int64_t position = std::int64_t{column} * problem.checkpoints.interval;
    if (position > length) return kNoSlot;
    const std::int64_t slot = problem.checkpoint_slot(sequence, static_cast<int>(position));
    return position == length && slot == last ? kNoSlot : slot;  // That is the same state twice.
  }
};

// NaN in a sequence's output, and in the slots that the problem's slot_uses() say it writes.
MERGANSER_HOST_DEVICE void poison_sequence(const auto& p, int sequence, Interval part, Team team) {
  const auto [batch, begin, length] = p.range(sequence);
  const Interval values{0, p.value_size};
  fill_nan(team, p.out, batch, Interval{begin, begin + length}, part, values);
  const auto uses = p.slot_uses();
  for (int column = 0; column < uses.writes_per_row(); ++column) {
    if (const std::int64_t slot = uses.written(sequence, column); slot != kNoSlot)
      fill_nan(team, p.final_state, slot, part, values, Interval{0, p.key_size});
  }
}

struct PrefillOnPool : KdaProblem {
  [[nodiscard]] MERGANSER_HOST_DEVICE SequenceSlots slot_uses() const {
    return {*this, sequences, slots.count};
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE int width() const { return heads; }

  MERGANSER_HOST_DEVICE void poison(int sequence, Interval part, Team team) const {
    poison_sequence(*this, sequence, part, team);
  }
};

MERGANSER_HOST_DEVICE inline bool slots_can_conflict(const KdaProblem& p) {
  return p.checkpoints.count > 0 || (p.sequences > 1 && (p.slots.read || p.slots.write));
}

// Whether one warp of the planner compares the slots, which spares a short call a launch. It starts
// a faulty sequence from a state of NaN.
MERGANSER_HOST_DEVICE inline bool planner_compares_slots(const KdaProblem& p) {
  return slots_can_conflict(p) && p.packed && p.sequences <= kWarpSize && p.checkpoints.count == 0;
}

// For the other calls, after the output pass.
void poison_faulty_sequences(const KdaProblem& problem, const Context& context);

}  // namespace merganser::delta::kda
