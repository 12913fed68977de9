#pragma once

#include <algorithm>

#include "delta/slot_faults.h"
#include "delta/tokens.h"
#include "merganser/context.h"

namespace merganser::delta {

// The GPU keeps a state in registers, which bounds the head sizes.
inline constexpr int kMaxDecodeHeadSize = 256;

template <int kRank>
View<kRank - 1> first_slot(const View<kRank>& pool) {
  View<kRank - 1> slot;
  slot.data = pool.data;
  slot.dtype = pool.dtype;
  std::copy_n(pool.stride + 1, kRank - 1, slot.stride);
  return slot;
}

// A checked call of either rule's decode operator, as every tier takes it.
struct DecodeProblem : Tokens {
  View<4> state;  // indexed [N, HV, V, K], whichever way it lies
  View<4> out;
  Slots slots;

  [[nodiscard]] bool empty() const { return batches == 0 || tokens == 0 || heads == 0; }

  [[nodiscard]] MERGANSER_HOST_DEVICE Slots slot_uses() const { return slots; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int width() const { return heads; }

  MERGANSER_HOST_DEVICE void spoil(int row, Interval part, Team team) const {
    const Interval values{0, value_size};
    fill_nan(team, out, row, Interval{0, tokens}, part, values);
    for (int column = 0; column < slots.writes_per_row(); ++column) {
      if (const std::int64_t slot = slots.written(row, column); slot != kNoSlot)
        fill_nan(team, state, slot, part, values, Interval{0, key_size});
    }
  }
};

void decode_cpu(const DecodeProblem& problem, const Context& context);
void decode_sm80(const DecodeProblem& problem, const Context& context);

}  // namespace merganser::delta
