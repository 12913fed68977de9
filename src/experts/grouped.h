#pragma once

#include <cstdint>

#include "gemm/product.h"

// What a tier must supply to run the experts' operators.
namespace merganser::experts {

// The axis of a Matrix that counts the groups. Its stride is 0 in a matrix that they divide.
inline constexpr int kGroupAxis = 1;

// Runs of rows that follow one another from row 0. Only the device knows their sizes. If one is
// negative, or they reach past `rows`, every result is NaN.
struct Groups {
  int count = 0;
  int rows = 0;
  View<1> sizes{};
};

// A product with one batch, one of whose axes is cut into groups.
struct GroupedProduct {
  enum class Cut : std::uint8_t {
    // Each group has its own b, with its block scales, and its own bias.
    rows,
    // Each group has its own output. Nothing past the last adds to any.
    depth,
  };

  matmul::Product product{};
  Cut cut = Cut::rows;
  Groups groups{};
  // If given, place i along the cut axis of a is place row_indices[i] of the `source_rows` that it
  // has in memory, or zeros if there is no such place. Its block scales go with it.
  View<1> row_indices{};
  int source_rows = 0;
  // Only with Cut::depth and row_indices: they apply to b instead of a.
  bool gathers_b = false;
  // With Cut::rows, whether the outputs' rows past the last group must be zero. If not, they may be
  // left as they are.
  bool clears_spare_rows = true;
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
Refusal refusal(const GroupedProduct& grouped, const matmul::Fusion& fusion);
template <Tier kTier>
void multiply(const GroupedProduct& grouped, const matmul::Fusion& fusion, const Context& context);
// After `multiply`, which takes an index that is too large for padding: makes the results of each
// such row in a group NaN.
template <Tier kTier>
void mark_bad_rows(const GroupedProduct& grouped, const View<1>& indices,
                   const matmul::Fusion& fusion, const Context& context);
template <Tier kTier>
void sum(const GroupSums& sums, const Context& context);

template <>
Refusal refusal<Tier::cpu>(const GroupedProduct&, const matmul::Fusion&);
template <>
Refusal refusal<Tier::sm80>(const GroupedProduct&, const matmul::Fusion&);
template <>
Refusal refusal<Tier::sm90>(const GroupedProduct&, const matmul::Fusion&);
template <>
void multiply<Tier::cpu>(const GroupedProduct&, const matmul::Fusion&, const Context&);
template <>
void multiply<Tier::sm80>(const GroupedProduct&, const matmul::Fusion&, const Context&);
template <>
void multiply<Tier::sm90>(const GroupedProduct&, const matmul::Fusion&, const Context&);
template <>
void mark_bad_rows<Tier::cpu>(const GroupedProduct&, const View<1>&, const matmul::Fusion&,
                              const Context&);
template <>
void sum<Tier::cpu>(const GroupSums&, const Context&);
// These two serve every card.
template <>
void mark_bad_rows<Tier::sm80>(const GroupedProduct&, const View<1>&, const matmul::Fusion&,
                               const Context&);
template <>
void sum<Tier::sm80>(const GroupSums&, const Context&);

}  // namespace merganser::experts
