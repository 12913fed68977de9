#include "attention/paged/sm90/short_plan.h"

#include <algorithm>
#include <cstdint>

namespace merganser::attention::paged::sm90 {
namespace {

std::int64_t tiles_of(const Problem& problem) {
  return std::int64_t{problem.requests} * problem.key_heads;
}

}  // namespace

int short_splits(const Problem& problem, int multiprocessors) {
  constexpr int kMostSplits = 8;
  return static_cast<int>(
      std::clamp<std::int64_t>(multiprocessors / tiles_of(problem), 1, kMostSplits));
}

int most_tile_keys(const Problem& problem) {
  return std::min(problem.max_keys, problem.window + problem.tokens);
}

// The limits are where the two kernels take the same time.
bool is_short(const Problem& problem) {
  constexpr int kMultiprocessors = 132;
  constexpr int kMostTiles = 1024;
  constexpr int kFewBlocks = 32;  // Even shares would give these keys many more.
  if (problem.packed || problem.batch_invariant || problem.empty()) return false;
  if (problem.tokens * problem.group > kShortTileRows || tiles_of(problem) > kMostTiles)
    return false;
  const int splits = short_splits(problem, kMultiprocessors);
  const int step_keys = std::max(problem.key_size, problem.value_size) <= 128 ? 64 : 32;
  const int most_steps = tiles_of(problem) * splits < kFewBlocks ? 8 : 16;
  return most_tile_keys(problem) <= splits * most_steps * step_keys;
}

}  // namespace merganser::attention::paged::sm90
