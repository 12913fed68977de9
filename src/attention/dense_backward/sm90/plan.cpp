#include "attention/dense_backward/sm90/plan.h"

#include <algorithm>
#include <cmath>

#include "core/workspace.h"

namespace merganser::attention::dense_backward::sm90 {
namespace {

// An H100's, for the workspace may not depend on the card.
constexpr int kMultiprocessors = 132;

constexpr std::size_t kAlignment = 256;  // of each array in the workspace

int shape_for(const Inputs& p) {
  const auto* found = std::ranges::find_if(kShapes, [&](const Shape& shape) {
    return p.head_size <= shape.head_size && p.value_size <= shape.value_size;
  });
  return static_cast<int>(std::min(found, std::end(kShapes) - 1) - std::begin(kShapes));
}

// A sequence of the mean length, which is all that the host knows of packed ones.
Band typical_band(const Masks& masks) {
  const int sequences = std::max(masks.packed_sequences - 2, 1);
  return Band::of({0, masks.queries / sequences}, {0, masks.keys / sequences}, masks.window);
}

// Fusing saves two products of seven, but clears, adds to and reads a float32 copy of grad_q.
bool fusing_pays(const Masks& masks, const Shape& shape) {
  constexpr int kLeastKeys = 800;
  // Scattered blocks meet that accumulator at different times, and so seldom in L2.
  constexpr int kLeastBlocks = 32;
  const BlockMask& blocks = masks.blocks;
  const double lists = 1.0 * blocks.batches * blocks.heads * blocks.query_blocks;
  if (blocks.entry_count < 2 * kLeastBlocks * lists) return false;
  const Band band = typical_band(masks);
  return band.queries.size() >= shape.query_step &&
         band.keys_of(band.queries.end * 3 / 4).size() >= kLeastKeys;
}

// Into how many splits to divide a GQA group. One needs no float32 accumulators of grad_k and
// grad_v in memory, but may leave multiprocessors idle.
int gqa_splits(const Inputs& p, int owned_keys) {
  constexpr int kMaxWorkTiles = 8 * kMultiprocessors;  // which bounds the workspace
  constexpr double kAccumulatorCost = 500;  // of writing and reading a tile's, in queries streamed
  const double work_tiles = 1.0 * p.masks.row_blocks(Rows::keys, owned_keys) * p.kv_heads;
  const Band band = typical_band(p.masks);
  const double middle = band.queries_of(band.keys.end / 2).size();
  const double longest = std::max<double>(band.queries_of(0).size(), middle);
  const auto time = [&](int splits) {
    const double rounds = work_tiles * splits / kMultiprocessors;
    const int heads = ceil_div(p.group(), splits);
    // Short work tiles fill the gaps that long ones leave; equal ones go in whole waves.
    const double span =
        longest > middle ? std::max(rounds * middle, longest) : std::ceil(rounds) * middle;
    return span * heads + (splits > 1 ? rounds * kAccumulatorCost : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= p.group() && work_tiles * splits <= kMaxWorkTiles; ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

TileQueue make_queue(const Masks& masks, Rows side, int height, int slices,
                     WorkspaceCarver& carver) {
  const int row_blocks = masks.row_blocks(side, height);
  return {.counts = carver.take<TileQueue::Counts>(1, kAlignment),
          .lists = carver.take<int>(std::size_t{TileQueue::kClasses} * row_blocks, kAlignment),
          .side = side,
          .height = height,
          .row_blocks = row_blocks,
          .slices = slices};
}

// Returns their size in bytes.
std::size_t add_accumulator(Output& output, const Masks& masks, int height, int width,
                            WorkspaceCarver& carver) {
  output.row_blocks = masks.row_blocks(output.side, height);
  output.height = height;
  output.column_blocks = width / kBlockColumns;
  const std::size_t count = std::size_t{1} * output.heads * output.splits * output.row_blocks *
                            output.acc_tiles_per_block();
  output.acc = carver.take<AccTile>(count, kAlignment);
  return count * sizeof(AccTile);
}

}  // namespace

Plan make_plan(const BackwardProblem& p, void* workspace) {
  Plan plan;
  plan.shape = shape_for(p);
  const Shape& shape = kShapes[plan.shape];
  plan.fused = shape.can_fuse() && !p.deterministic && fusing_pays(p.masks, shape);
  const int owned_keys = shape.owned_rows(Rows::keys);
  const int splits = gqa_splits(p, owned_keys);

  const float scale = p.scoring.scale;
  plan.grad_q = {p.grad_q, Rows::queries, p.heads, p.head_size, scale};
  plan.grad_k = {p.grad_k, Rows::keys, p.kv_heads, p.head_size, scale};
  plan.grad_v = {p.grad_v, Rows::keys, p.kv_heads, p.value_size};

  WorkspaceCarver carver(workspace);
  auto* terms = carver.take<std::byte>(RowTerms::bytes(p, shape.query_step), kAlignment);
  if (terms != nullptr) plan.terms = RowTerms::in(terms, p, shape.query_step);
  plan.key_queue = make_queue(p.masks, Rows::keys, owned_keys, p.kv_heads * splits, carver);
  if (plan.fused) {
    const auto bytes =
        add_accumulator(plan.grad_q, p.masks, shape.query_step, shape.head_size, carver);
    if (workspace != nullptr) plan.cleared = {reinterpret_cast<std::byte*>(plan.grad_q.acc), bytes};
  } else {
    plan.query_queue =
        make_queue(p.masks, Rows::queries, shape.owned_rows(Rows::queries), p.heads, carver);
  }
  if (splits > 1) {
    plan.grad_k.splits = plan.grad_v.splits = splits;
    add_accumulator(plan.grad_k, p.masks, owned_keys, shape.head_size, carver);
    add_accumulator(plan.grad_v, p.masks, owned_keys, shape.value_size, carver);
  }
  plan.bytes = carver.size();
  return plan;
}

}  // namespace merganser::attention::dense_backward::sm90
