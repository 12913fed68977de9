#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/dense_backward/problem.h"

// How the Hopper backward pass divides a problem. See docs/attention-backward-kernel.md.
namespace merganser::attention::dense_backward::sm90 {

inline constexpr int kBlockRows = 64;  // that a warpgroup owns
inline constexpr int kBlockColumns = 64;

// How two warpgroups fit grad_k, grad_v and the scores of a step into their registers.
enum class Sharing : std::uint8_t {
  joint,       // each has 64 keys, and holds the scores and their gradients together
  sequential,  // each has 64 keys, and is done with the scores before it starts on their gradients
  by_role,     // both have the same 64 keys; one accumulates grad_v, and the other grad_k
};

// The head sizes that kernels are compiled for. Smaller ones are padded with zeros.
struct Shape {
  int head_size;
  int value_size;
  Sharing sharing;
  int query_step;  // queries that a block of keys takes at a time
  int key_step;    // and the reverse

  [[nodiscard]] constexpr bool can_fuse() const { return sharing != Sharing::by_role; }
  [[nodiscard]] constexpr int owned_rows(Rows side) const {
    return side == Rows::keys && sharing == Sharing::by_role ? kBlockRows : 2 * kBlockRows;
  }
};

inline constexpr Shape kShapes[] = {{64, 64, Sharing::joint, 128, 128},
                                    {128, 128, Sharing::joint, 64, 128},
                                    {192, 128, Sharing::sequential, 64, 64},
                                    {256, 256, Sharing::by_role, 64, 64}};

// A 16 x 64 float32 accumulator in memory, in the order in which a warp's lanes hold it.
struct alignas(16) AccTile {
  static constexpr int kRows = 16;
  static constexpr int kVectors = 8;

  float vectors[kVectors][kWarpSize][4];
};

// Where a gradient goes: straight to `view`, or first to `acc`, which `postprocess` rounds.
struct Output {
  View<4> view;
  Rows side = Rows::keys;
  int heads = 0;
  int columns = 0;
  float factor = 1;

  AccTile* acc = nullptr;  // [heads, splits, row_blocks, height / 16, column_blocks]
  int splits = 1;
  int row_blocks = 0;
  int height = 0;
  int column_blocks = 0;

  [[nodiscard]] MERGANSER_HOST_DEVICE int acc_tiles_per_block() const {
    return height / AccTile::kRows * column_blocks;
  }
};

// The row blocks of one side, sorted into classes of like length, the longest first. A work tile is
// a row block in one *slice*: a query head, or a split of a GQA group.
struct TileQueue {
  static constexpr int kClasses = kWarpSize;

  struct Counts {
    int taken;           // work tiles
    int ends[kClasses];  // row blocks, up to and including each class
  };

  Counts* counts = nullptr;
  int* lists = nullptr;  // [kClasses, row blocks]
  Rows side = Rows::keys;
  int height = 0;
  int row_blocks = 0;
  int slices = 0;

  [[nodiscard]] MERGANSER_HOST_DEVICE int max_work_tiles() const { return row_blocks * slices; }
};

struct Plan {
  int shape = 0;       // in kShapes
  bool fused = false;  // whether the blocks of keys add up grad_q, in any order
  RowTerms terms;
  TileQueue key_queue, query_queue;
  Output grad_q, grad_k, grad_v;
  std::span<std::byte> cleared;
  std::size_t bytes = 0;
};

// With a null workspace, only to learn its size.
Plan make_plan(const BackwardProblem& problem, void* workspace);

void sort_row_blocks(const Masks& masks, const Plan& plan, const Context& context);
void postprocess(const Masks& masks, const Output& output, const Context& context);

}  // namespace merganser::attention::dense_backward::sm90
