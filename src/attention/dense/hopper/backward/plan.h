#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/dense/problem.h"

// How the Hopper backward pass divides a problem. See docs/attention-backward-kernel.md.
namespace merganser::attention::dense::hopper::backward {

inline constexpr int kGroupRows = 64;  // of a warpgroup's products
inline constexpr int kBlockColumns = 64;

// How two warpgroups fit the sums of their keys and the scores of a step into their registers.
enum class Fit : std::uint8_t {
  at_once,  // each has 64 keys, and holds the scores and their gradients together
  in_turn,  // each has 64 keys, and is done with the scores before it starts on their gradients
  by_role,  // both have the same 64 keys; one sums grad_v, and the other grad_k
};

// The head sizes that kernels are compiled for. Smaller ones are padded with zeros.
struct Shape {
  int head_size;
  int value_size;
  Fit fit;
  int query_step;  // queries that a block of keys takes at a time
  int key_step;    // and the reverse

  [[nodiscard]] constexpr bool can_fuse() const { return fit != Fit::by_role; }
  [[nodiscard]] constexpr int owned_rows(Rows side) const {
    return side == Rows::keys && fit == Fit::by_role ? kGroupRows : 2 * kGroupRows;
  }
};

inline constexpr Shape kShapes[] = {{64, 64, Fit::at_once, 128, 128},
                                    {128, 128, Fit::at_once, 64, 128},
                                    {192, 128, Fit::in_turn, 64, 64},
                                    {256, 256, Fit::by_role, 64, 64}};

// 16 x 64 float32 sums, in the order in which a warp's lanes hold them.
struct alignas(16) Fragment {
  static constexpr int kRows = 16;
  static constexpr int kPieces = 8;

  float pieces[kPieces][kWarpSize][4];
};

// Where a gradient goes: straight to `view`, or first to `sums`, which a last pass adds up.
struct Output {
  View<4> view;
  Rows side = Rows::keys;
  int heads = 0;
  int columns = 0;
  float factor = 1;

  Fragment* sums = nullptr;  // [heads, parts, strips, height / 16, column_blocks]
  int parts = 1;
  int strips = 0;
  int height = 0;
  int column_blocks = 0;

  [[nodiscard]] MERGANSER_HOST_DEVICE int strip_fragments() const {
    return height / Fragment::kRows * column_blocks;
  }
};

// The strips of one side, sorted into classes of like length, the longest first. A job is a strip
// in one *slice*: a query head, or a part of the query heads of a key head.
struct Queue {
  static constexpr int kClasses = kWarpSize;

  struct Counts {
    int taken;           // jobs
    int ends[kClasses];  // strips, up to and including each class
  };

  Counts* counts = nullptr;
  int* lists = nullptr;  // [kClasses, strips]
  Rows side = Rows::keys;
  int height = 0;
  int strips = 0;
  int slices = 0;

  [[nodiscard]] MERGANSER_HOST_DEVICE int most_jobs() const { return strips * slices; }
};

struct Plan {
  int shape = 0;       // in kShapes
  bool fused = false;  // whether the blocks of keys add up grad_q, in any order
  RowTerms terms;
  Queue key_queue, query_queue;
  Output grad_q, grad_k, grad_v;
  std::span<std::byte> cleared;
  std::size_t bytes = 0;
};

// With a null workspace, only to learn its size.
Plan make_plan(const BackwardProblem& problem, void* workspace);

void sort_strips(const Masks& masks, const Plan& plan, const Context& context);
void run_passes(const BackwardProblem& problem, const Plan& plan, const Context& context);
void finish_sums(const Masks& masks, const Output& output, const Context& context);

}  // namespace merganser::attention::dense::hopper::backward
