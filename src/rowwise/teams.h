#pragma once

#include <cstdint>
#include <initializer_list>

#include "rowwise/rows.h"

// How a GPU divides rows among threads. A team of threads keeps one row in registers, so that it
// is read once: a few lanes for a short row, up to a cluster of blocks for a long one.
namespace merganser::rowwise {

inline constexpr int kVectorWidth = 8;  // elements that a thread moves at a time
inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kMaxClusterBlocks = 16;

struct Teams {
  int vectors;  // that a thread holds: 1, 2 or 4
  int threads;  // of a team in one block: a power of two up to 32, or a multiple of 32
  int blocks;   // of a team: the cluster's size
  int teams_per_block;
  int passes;      // above 1, the row does not fit and is read twice
  int rows_ahead;  // a team brings the row this far on into L2; 0 for none
  DType held;      // in registers: the operands' own dtype if they share it, else float32
  bool regular;    // whether all rows are aligned and consist of whole vectors
};

struct TeamLimits {
  int vectors;
  bool resident;      // whether teams stay and take many rows
  int columns_ahead;  // how far L2 is kept ahead, counted over all rows
  int cluster_blocks;
  int multiprocessors;
};

// Vectors are aligned with the first of `operands`. Absent operands and weights are ignored.
Teams choose_teams(RowShape shape, std::initializer_list<const Rows*> operands,
                   std::initializer_list<const Rows*> weights, const TeamLimits& limits);

}  // namespace merganser::rowwise
