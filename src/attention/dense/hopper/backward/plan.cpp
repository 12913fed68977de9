#include "attention/dense/hopper/backward/plan.h"

#include <algorithm>
#include <cmath>

namespace merganser::attention::dense::hopper::backward {
namespace {

// An H100's, for the workspace may not depend on the card.
constexpr int kMultiprocessors = 132;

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
  // Scattered blocks meet those sums at different times, and so seldom in L2.
  constexpr int kLeastBlocks = 32;
  const BlockMask& blocks = masks.blocks;
  const double lists = 1.0 * blocks.batches * blocks.heads * blocks.query_blocks;
  if (blocks.entry_count < 2 * kLeastBlocks * lists) return false;
  const Band band = typical_band(masks);
  return band.queries.size() >= shape.query_step &&
         band.keys_of(band.queries.end * 3 / 4).size() >= kLeastKeys;
}

// Into how many parts to cut the query heads of a key head. One needs no float32 sums of grad_k and
// grad_v, but may leave multiprocessors idle.
int parts_of_group(const Inputs& p, int owned_keys) {
  constexpr int kMostJobs = 8 * kMultiprocessors;  // which bounds the workspace
  constexpr double kSumsCost = 500;  // of writing and reading a job's sums, in queries streamed
  const double jobs = 1.0 * p.masks.strips(Rows::keys, owned_keys) * p.kv_heads;
  const Band band = typical_band(p.masks);
  const double middle = band.queries_of(band.keys.end / 2).size();
  const double longest = std::max<double>(band.queries_of(0).size(), middle);
  const auto time = [&](int parts) {
    const double rounds = jobs * parts / kMultiprocessors;
    const int heads = ceil_div(p.group(), parts);
    // Short jobs fill the gaps that long ones leave; equal ones go in whole rounds.
    const double span =
        longest > middle ? std::max(rounds * middle, longest) : std::ceil(rounds) * middle;
    return span * heads + (parts > 1 ? rounds * kSumsCost : 0);
  };
  int best = 1;
  for (int parts = 2; parts <= p.group() && jobs * parts <= kMostJobs; ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

class Arena {
 public:
  explicit Arena(void* memory) : memory_(static_cast<std::byte*>(memory)) {}

  template <typename T>
  T* take(std::size_t count) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t start = used_;
    used_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + start);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

Queue make_queue(const Masks& masks, Rows side, int height, int slices, Arena& arena) {
  const int strips = masks.strips(side, height);
  return {.counts = arena.take<Queue::Counts>(1),
          .lists = arena.take<int>(std::size_t{Queue::kClasses} * strips),
          .side = side,
          .height = height,
          .strips = strips,
          .slices = slices};
}

// Returns their size in bytes.
std::size_t add_sums(Output& output, const Masks& masks, int height, int width, Arena& arena) {
  output.strips = masks.strips(output.side, height);
  output.height = height;
  output.column_blocks = width / kBlockColumns;
  const std::size_t count =
      std::size_t{1} * output.heads * output.parts * output.strips * output.strip_fragments();
  output.sums = arena.take<Fragment>(count);
  return count * sizeof(Fragment);
}

}  // namespace

Plan make_plan(const BackwardProblem& p, void* workspace) {
  Plan plan;
  plan.shape = shape_for(p);
  const Shape& shape = kShapes[plan.shape];
  plan.fused = shape.can_fuse() && !p.deterministic && fusing_pays(p.masks, shape);
  const int owned_keys = shape.owned_rows(Rows::keys);
  const int parts = parts_of_group(p, owned_keys);

  const float scale = p.scoring.scale;
  plan.grad_q = {p.grad_q, Rows::queries, p.heads, p.head_size, scale};
  plan.grad_k = {p.grad_k, Rows::keys, p.kv_heads, p.head_size, scale};
  plan.grad_v = {p.grad_v, Rows::keys, p.kv_heads, p.value_size};

  Arena arena(workspace);
  auto* terms = arena.take<std::byte>(RowTerms::bytes(p, shape.query_step));
  if (terms != nullptr) plan.terms = RowTerms::in(terms, p, shape.query_step);
  plan.key_queue = make_queue(p.masks, Rows::keys, owned_keys, p.kv_heads * parts, arena);
  if (plan.fused) {
    const auto bytes = add_sums(plan.grad_q, p.masks, shape.query_step, shape.head_size, arena);
    if (workspace != nullptr)
      plan.cleared = {reinterpret_cast<std::byte*>(plan.grad_q.sums), bytes};
  } else {
    plan.query_queue =
        make_queue(p.masks, Rows::queries, shape.owned_rows(Rows::queries), p.heads, arena);
  }
  if (parts > 1) {
    plan.grad_k.parts = plan.grad_v.parts = parts;
    add_sums(plan.grad_k, p.masks, owned_keys, shape.head_size, arena);
    add_sums(plan.grad_v, p.masks, owned_keys, shape.value_size, arena);
  }
  plan.bytes = arena.used();
  return plan;
}

}  // namespace merganser::attention::dense::hopper::backward
