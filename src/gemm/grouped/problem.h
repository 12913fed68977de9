#pragma once

#include <cstdint>

#include "gemm/common/product.h"

// What a tier must supply to run the experts' operators.
namespace merganser::matmul::grouped {

// The axis of a Matrix that counts the groups. Its stride is 0 in a matrix that they divide.
inline constexpr int kGroupAxis = 1;

// Runs of rows that follow one another from row 0. Only the device knows their sizes. If one is
// negative, or they reach past `rows`, every result is NaN.
struct Groups {
  int count = 0;
  int rows = 0;
  View<1> sizes{};  // absent if one group has all the rows

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t size(int group) const {
    return sizes ? load_index(sizes, group) : rows;
  }
};

// A product with one batch, whose M or K is ragged: divided into groups.
struct GroupedProduct {
  Product product{};
  // With ragged M, each group has its own b, with its block scales, and its own bias. With ragged
  // K, each has its own output, and nothing past the last group adds to any.
  bool ragged_k = false;
  Groups groups{};
  // If given, entry i along the ragged axis of a is entry row_indices[i] of the `source_rows` that
  // it has in memory, or zeros if there is no such entry. Its block scales go with it.
  View<1> row_indices{};
  int source_rows = 0;
  // Only with ragged K and row_indices: they apply to b instead of a.
  bool gathers_b = false;
  // With ragged M, whether the outputs' rows past the last group must be zero. If not, they may be
  // left as they are.
  bool clears_tail_rows = true;
};

// out[e] = the sum of the rows of group e.
struct GroupSums {
  Groups groups{};
  int columns = 0;
  View<2> in{};
  View<2> out{};
};

// The workspace of `multiply`: a counter with which blocks claim their tiles.
inline constexpr std::size_t kMultiplyWorkspace = 16;

// `multiply` takes what `refusal` lets pass, and no Fusion::backward.
template <Tier kTier>
Refusal refusal(const GroupedProduct& grouped, const Fusion& fusion);
template <Tier kTier>
void multiply(const GroupedProduct& grouped, const Fusion& fusion, const Context& context);
// After `multiply`, which takes an index that is too large for padding: makes the results of each
// such row in a group NaN.
template <Tier kTier>
void mark_bad_rows(const GroupedProduct& grouped, const View<1>& indices, const Fusion& fusion,
                   const Context& context);
template <Tier kTier>
void sum(const GroupSums& sums, const Context& context);

template <>
Refusal refusal<Tier::cpu>(const GroupedProduct&, const Fusion&);
template <>
Refusal refusal<Tier::sm80>(const GroupedProduct&, const Fusion&);
template <>
Refusal refusal<Tier::sm90>(const GroupedProduct&, const Fusion&);
template <>
void multiply<Tier::cpu>(const GroupedProduct&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm80>(const GroupedProduct&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm90>(const GroupedProduct&, const Fusion&, const Context&);
template <>
void mark_bad_rows<Tier::cpu>(const GroupedProduct&, const View<1>&, const Fusion&, const Context&);
template <>
void sum<Tier::cpu>(const GroupSums&, const Context&);
// These two serve every card.
template <>
void mark_bad_rows<Tier::sm80>(const GroupedProduct&, const View<1>&, const Fusion&,
                               const Context&);
template <>
void sum<Tier::sm80>(const GroupSums&, const Context&);

}  // namespace merganser::matmul::grouped
