#pragma once

#include <cstdint>
#include <initializer_list>

#include "rowwise/rows.h"

// How a GPU divides rows among threads. A team of threads keeps one row in registers, so that it
// is read once: a few lanes for a short row, up to a cluster of blocks for a long one.
namespace merganser::rowwise {

inline constexpr int kMaxVectors = 4;  // that a thread holds
inline constexpr int kMaxBlockThreads = 512;
// Several such blocks on a multiprocessor overlap their waits better than one large one.
inline constexpr int kSmallBlockThreads = 256;
inline constexpr int kMaxClusterBlocks = 16;

struct Teams {
  int vectors;          // that a thread holds: 1 or kMaxVectors
  int threads;          // of a team in one block: a power of two up to 32, or a multiple of 32
  int blocks;           // of a team: the cluster's size
  int teams_per_block;  // a power of two, and 1 for teams of more than a warp
  int passes;           // above 1, the row does not fit and is read twice
  int rows_ahead;       // a team brings the row this far on into L2; 0 for none
  int alignment;        // in elements, of a team's first vector
  DType held;           // in registers: the operands' own dtype if they share it, else float32
  bool regular;         // whether all rows are aligned and consist of whole vectors
  bool contiguous;      // whether all rows are; no kernel takes others
};

// Of one Stash, for each thread.
constexpr int stash_bytes(int vectors) { return (vectors * kVectorWidth + 1) * 4; }

struct TeamLimits {
  int multiprocessors;
  int cluster_blocks;
  int lone_block_threads = kMaxBlockThreads;  // a larger team is a cluster
  int block_threads = kMaxBlockThreads;       // a larger share takes several passes
  int packed_block_threads = 64;              // teams of up to a warp are packed into such blocks
  bool two_inputs = false;                    // of the row's size
};

// Vectors are aligned with the first of `operands`. Absent operands and weights are ignored.
Teams choose_teams(RowShape shape, std::initializer_list<const Rows*> operands,
                   std::initializer_list<const Rows*> weights, const TeamLimits& limits);

}  // namespace merganser::rowwise
