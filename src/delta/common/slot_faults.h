#pragma once

#include <concepts>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "core/nan_fill.h"
#include "delta/common/slots.h"

// A row is *faulty* if another row writes a slot that it reads or writes, or if its num_accepted is
// out of range. On every tier its output and the slots that it writes become NaN. No other row is
// affected, since no other row uses those slots.
namespace merganser::delta {

// The slots that the rows of a call use. Either function may give kNoSlot.
template <typename Uses>
concept SlotUses = requires(const Uses& uses, int row, int column) {
  { uses.rows + uses.count + uses.writes_per_row() } -> std::integral;
  { uses.source(row) } -> std::same_as<std::int64_t>;
  { uses.written(row, column) } -> std::same_as<std::int64_t>;
  { uses.accepted_in_range(row) } -> std::same_as<bool>;
  { Uses::kWritesInOrder } -> std::convertible_to<bool>;  // so that a row may repeat a slot
};

// A call on a pool. It has width() heads or channels, and `poison` fills some of a row's with NaN.
template <typename Problem>
concept OnPool = requires(const Problem& problem, int row, Interval part, Team team) {
  { problem.slot_uses() } -> SlotUses;
  { problem.width() } -> std::same_as<int>;
  problem.poison(row, part, team);
};

// A padding row may have any count.
MERGANSER_HOST_DEVICE bool has_bad_count(const SlotUses auto& uses, int row) {
  return !uses.accepted_in_range(row) && uses.source(row) != kNoSlot;
}

struct Conflict {
  int row;
  int writer;
  std::int64_t slot;
  bool reads;  // else `row` writes it too
};

template <SlotUses Uses>
std::vector<Conflict> find_conflicts(const Uses& uses) {
  std::vector<Conflict> conflicts;
  std::unordered_map<std::int64_t, int> writers;
  for (int row = 0; row < uses.rows; ++row) {
    for (int column = 0; column < uses.writes_per_row(); ++column) {
      const std::int64_t slot = uses.written(row, column);
      if (slot == kNoSlot) continue;
      const auto [first, is_new] = writers.try_emplace(slot, row);
      if (is_new || (first->second == row && Uses::kWritesInOrder)) continue;
      conflicts.push_back({.row = first->second, .writer = row, .slot = slot, .reads = false});
      conflicts.push_back({.row = row, .writer = first->second, .slot = slot, .reads = false});
    }
  }
  for (int row = 0; row < uses.rows; ++row) {
    const auto found = writers.find(uses.source(row));
    if (found != writers.end() && found->second != row)
      conflicts.push_back(
          {.row = row, .writer = found->second, .slot = found->first, .reads = true});
  }
  return conflicts;
}

std::vector<bool> find_faulty_rows(const SlotUses auto& uses) {
  std::vector<bool> faulty(uses.rows);
  for (int row = 0; row < uses.rows; ++row) faulty[row] = has_bad_count(uses, row);
  for (const Conflict& conflict : find_conflicts(uses)) faulty[conflict.row] = true;
  return faulty;
}

// For the CPU tier, which then skips the rows that this gives.
std::vector<bool> poison_faulty_rows(const OnPool auto& problem) {
  std::vector<bool> faulty = find_faulty_rows(problem.slot_uses());
  for (std::size_t row = 0; row < faulty.size(); ++row) {
    if (faulty[row]) problem.poison(static_cast<int>(row), {0, problem.width()}, {});
  }
  return faulty;
}

}  // namespace merganser::delta
