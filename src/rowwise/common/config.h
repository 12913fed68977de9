#pragma once

#include <cstdint>
#include <initializer_list>

#include "rowwise/common/rows.h"

// The launch configuration of a row kernel. A row group is the threads that keep one row in
// registers, so that it is read once: a few lanes for a short row, up to a cluster of blocks for a
// long one.
namespace merganser::rowwise {

inline constexpr int kMaxVectors = 4;  // that a thread holds
inline constexpr int kMaxBlockThreads = 512;
// Several such blocks on a multiprocessor overlap their waits better than one large one.
inline constexpr int kSmallBlockThreads = 256;
inline constexpr int kMaxClusterBlocks = 16;

struct RowConfig {
  int vectors;           // that a thread holds: 1 or kMaxVectors
  int threads;           // of a group in one block: a power of two up to 32, or a multiple of 32
  int blocks;            // of a group: the cluster's size
  int groups_per_block;  // a power of two, and 1 for groups of more than a warp
  int passes;            // above 1, the row does not fit and is read twice
  int prefetch_rows;     // a group prefetches the row this far ahead into L2; 0 for none
  int alignment;         // in elements, of a group's first vector
  DType dtype;           // in registers: the operands' own dtype if they share it, else float32
  bool regular;          // whether all rows are aligned and consist of whole vectors
  bool contiguous;       // whether all rows are; no kernel takes others
};

// Of one SmemAccumulator, per thread.
constexpr int smem_accumulator_bytes(int vectors) { return (vectors * kVectorWidth + 1) * 4; }

struct RowLimits {
  int multiprocessors;
  int cluster_blocks;
  int single_block_threads = kMaxBlockThreads;  // a larger group is a cluster
  int block_threads = kMaxBlockThreads;         // more work per block takes several passes
  int packed_block_threads = 64;  // groups of up to a warp are packed into such blocks
  bool two_inputs = false;        // of the row's size
};

// Vectors are aligned with the first of `operands`. Absent operands and weights are ignored.
RowConfig choose_config(RowShape shape, std::initializer_list<const Rows*> operands,
                        std::initializer_list<const Rows*> weights, const RowLimits& limits);

}  // namespace merganser::rowwise
