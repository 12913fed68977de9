#pragma once

#include "gemm/grouped/problem.h"
#include "gemm/mainloop/sm80/config.h"

// The sm80 tier runs a group's tile as a tile of a dense product whose batch is {skipped, group}.
// `skipped` is the K before the group with ragged K, and else 0.
namespace merganser::matmul::grouped::sm80 {

using namespace matmul::sm80;

// The entries of an operand's ragged axis that row_indices name.
struct Gather {
  View<1> indices;
  int source_rows;
  bool along_k;
  bool of_b;
};

struct GroupedPlan {
  Plan dense;  // without the block scales of a, which go with its rows
  Matrix a_block_scale;
  Groups groups;
  Gather gather;
  bool ragged_k;
  int most_tiles;  // whatever the groups' sizes
};

// Whether there is nothing to write.
bool is_empty(const GroupedProduct& grouped);

// For a product that is not empty, and that the tier does not refuse.
GroupedPlan make_plan(const GroupedProduct& grouped, const Fusion& fusion, int multiprocessors);

}  // namespace merganser::matmul::grouped::sm80
