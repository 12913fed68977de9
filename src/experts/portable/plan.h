#pragma once

#include "experts/grouped.h"
#include "gemm/portable/plan.h"

// The sm80 tier runs a group's tile as a tile of a dense product whose batch is {skipped, group}.
// `skipped` is the depth before the group with Cut::depth, and else 0.
namespace merganser::experts::portable {

// The places of an operand that row_indices name.
struct Selection {
  View<1> indices;
  int source_rows;
  bool along_depth;
  bool of_b;
};

struct GroupedPlan {
  matmul::portable::Plan dense;  // without the block scales of a, which go with its rows
  matmul::Matrix a_block_scale;
  Groups groups;
  Selection selection;
  bool cuts_depth;
  int most_tiles;  // whatever the groups' sizes
};

// Whether there is nothing to write.
bool is_empty(const GroupedProduct& grouped);

// For a product that is not empty, and that the tier does not refuse.
GroupedPlan make_plan(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                      int multiprocessors);

}  // namespace merganser::experts::portable
