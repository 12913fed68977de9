#pragma once

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"

// Causal masks, windows and the ends of a sequence, as one shape.
namespace merganser::attention {

// Of queries and of keys. The sum of a position and a diagonal then fits an int.
inline constexpr int kMaxTokens = 1 << 29;

// [begin, end), which is empty if end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] MERGANSER_HOST_DEVICE bool empty() const { return end <= begin; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int size() const { return std::max(end - begin, 0); }
  [[nodiscard]] MERGANSER_HOST_DEVICE bool contains(int i) const { return begin <= i && i < end; }
  MERGANSER_HOST_DEVICE Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  friend constexpr bool operator==(Range, Range) = default;
};

// How many keys a query sees before and after its own. A causal mask has right = 0.
struct Window {
  static constexpr int kUnbounded = kMaxTokens;

  int left = kUnbounded;
  int right = kUnbounded;
};

// What the queries of one sequence see of its keys: query i sees key j if low <= j - i <= high.
// Positions are rows of the operands, so those of a packed sequence do not start at zero.
struct Band {
  Range queries, keys;
  int low = 0;
  int high = -1;

  // The last query's own key is the last key.
  MERGANSER_HOST_DEVICE static Band of(Range queries, Range keys, Window window) {
    const int own = keys.end - queries.end;
    return {queries, keys, own - window.left, own + window.right};
  }

  // True of the rows that lie outside every packed sequence, and only of those.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_padding() const { return high < low; }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool sees(int query, int key) const {
    return keys_of(query).contains(key);
  }

  // The keys that any of these queries sees, and the reverse. Rows of another sequence see none.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range keys_of(Range rows) const {
    rows = rows & queries;
    if (rows.empty() || is_padding()) return {};
    return keys & Range{rows.begin + low, rows.end + high};
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE Range keys_of(int query) const {
    return queries.contains(query) ? keys & Range{query + low, query + high + 1} : Range{};
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE Range queries_of(Range rows) const {
    return transposed().keys_of(rows);
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE Range queries_of(int key) const {
    return transposed().keys_of(key);
  }

  // The keys that all of these queries see: tiles inside it need no mask. Rows of another sequence
  // are left out of account, since their results are not stored.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range keys_of_all(Range rows) const {
    rows = rows & queries;
    return keys & Range{rows.end - 1 + low, rows.begin + high + 1};
  }

  // Whether a tile lies wholly inside the band, on all four sides.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool covers(Range rows, Range columns) const {
    return (rows & queries) == rows && (columns & keys_of_all(rows)) == columns;
  }

  // The same band with keys for queries.
  [[nodiscard]] MERGANSER_HOST_DEVICE Band transposed() const {
    return {keys, queries, -high, -low};
  }
};

// What the rows of a tile, a row block or a list stand for. Backward kernels hold transposed
// scores.
enum class Rows : std::uint8_t { queries, keys };

MERGANSER_HOST_DEVICE constexpr Rows other(Rows side) {
  return side == Rows::queries ? Rows::keys : Rows::queries;
}

}  // namespace merganser::attention
