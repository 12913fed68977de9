#pragma once

#include <cstddef>
#include <cstdint>

#include "core/boundaries.h"
#include "core/nan_fill.h"
#include "delta/common/slots.h"

// Decoding rows of different lengths, which cu_seqlens packs into one batch.
//
// Such a call is restated as one of N batches that are a token apart. Token t of a row is then at
// [origin, t] in every operand, as it is in any other call.
namespace merganser::delta {

// The boundaries of packed rows, if there are any.
struct Packing {
  View<1> cu_seqlens;
  bool packed = false;  // a workspace query has no pointers to tell by
  int rows = 0;
  int tokens = 0;  // along the packed axis

  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_bad_boundary(int first = 0, int step = 1) const {
    return merganser::has_bad_boundary(cu_seqlens, rows, tokens, first, step);
  }

  // Clamped, so that bad contents cannot lead outside the operands.
  [[nodiscard]] MERGANSER_HOST_DEVICE int boundary(int index) const {
    const std::int64_t token = load_index(cu_seqlens, index);
    if (token < 0) return 0;
    return token > tokens ? tokens : static_cast<int>(token);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE RowSpan span(int row) const {
    const int begin = boundary(row);
    const int end = boundary(row + 1);
    return {.origin = begin, .length = end > begin ? end - begin : 0};
  }

  // Calls fill(token, is_nan) for every `step`-th token from `first` on that no row computes: those
  // outside the boundaries, or if any boundary is `bad`, all.
  MERGANSER_HOST_DEVICE void fill_unused(bool bad, int first, int step, const auto& fill) const {
    const int begin = bad ? tokens : boundary(0);
    const int end = boundary(rows);
    for (std::int64_t token = first; token < tokens; token += step) {
      if (token < begin || token >= end) fill(static_cast<int>(token), bad);
    }
  }
};

// Its batches become a token apart.
template <int kRank>
void overlap_batches(View<kRank>& view) {
  view.stride[0] = view.stride[1];
}

// `tokens` is the most that a row may have. A longer row is faulty, and an empty one is padding.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): callers are templates
struct RaggedSlots : Slots {
  Packing packing;

  [[nodiscard]] MERGANSER_HOST_DEVICE int length(int row) const {
    return packing.packed ? packing.span(row).length : tokens;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool accepted_in_range(int row) const {
    return Slots::accepted_in_range(row) && length(row) <= tokens;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t source(int row) const {
    return length(row) == 0 ? kNoSlot : Slots::source(row);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t destination(int row, int token,
                                                               std::int64_t source) const {
    if (!writes_every_token && token + 1 < length(row)) return kNoSlot;
    return writes_where_it_reads ? source : live(load_index(write, row, token));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t written(int row, int column) const {
    return column < length(row) ? Slots::written(row, column) : kNoSlot;
  }
};

// A decode problem whose rows may be packed. It is an OnPool; see slot_faults.h.
template <typename Dense>
struct Ragged : Dense {
  Packing packing;

  [[nodiscard]] bool empty() const {
    return packing.packed ? packing.tokens == 0 || this->width() == 0 : Dense::empty();
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE RowSpan span(int row) const {
    return packing.packed ? packing.span(row) : Dense::span(row);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE RaggedSlots slot_uses() const {
    return {this->slots, packing};
  }

  MERGANSER_HOST_DEVICE void poison(int row, Interval part, Team team) const {
    // A dense call in which this row's batch has just its tokens.
    const RowSpan own = span(row);
    Dense dense = static_cast<const Dense&>(*this);
    dense.out.data = static_cast<std::byte*>(dense.out.data) +
                     dense.out.offset(own.origin - row) * size_of(dense.out.dtype);
    dense.tokens = own.length;
    if (own.length < dense.slots.tokens) dense.slots.tokens = own.length;
    dense.poison(row, part, team);
  }
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

template <typename Problem>
inline constexpr bool kIsRagged = false;
template <typename Dense>
inline constexpr bool kIsRagged<Ragged<Dense>> = true;

// How many rows a kernel's grid has. Even a call with none has tokens to fill.
template <typename Problem>
int grid_rows(const Problem& problem) {
  return problem.slots.rows > 0 ? problem.slots.rows : 1;
}

// For the CPU tier, with `fill` as in Packing::fill_unused. False if no row is left to run.
template <typename Dense>
bool begin_rows(const Ragged<Dense>& problem, const auto& fill) {
  if (!problem.packing.packed) return true;
  const bool bad = problem.packing.has_bad_boundary();
  problem.packing.fill_unused(bad, 0, 1, fill);
  for (int row = 0; bad && row < problem.slots.rows; ++row) {
    if (problem.slot_uses().source(row) != kNoSlot) problem.poison(row, {0, problem.width()}, {});
  }
  return !bad;
}

}  // namespace merganser::delta
