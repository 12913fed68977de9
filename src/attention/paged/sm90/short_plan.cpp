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

// The limits are where the two ways take the same time.
int most_short_keys(const Problem& problem) {
  constexpr int kMultiprocessors = 132;
  constexpr int kFewBlocks = 32;  // Even shares would give these keys many more.
  const int splits = short_splits(problem, kMultiprocessors);
  const int step_keys = std::max(problem.key_size, problem.value_size) <= 128 ? 64 : 32;
  const int most_steps = tiles_of(problem) * splits < kFewBlocks ? 8 : 16;
  return splits * most_steps * step_keys;
}

bool is_short(const Problem& problem) {
  constexpr int kMostTiles = 1024;
  if (problem.packed || problem.batch_invariant || problem.empty()) return false;
  return problem.tokens * problem.group <= kShortTileRows && tiles_of(problem) <= kMostTiles &&
         most_tile_keys(problem) <= most_short_keys(problem);
}

bool may_be_short(const Problem& problem) {
  // On long keys this kernel's shares are slower than wgmma's, the more so with many tiles.
  constexpr int kMostKeys = 1 << 16;
  constexpr int kMostTiles = 64;
  constexpr int kMostKeysOfMoreTiles = 1 << 18;
  constexpr int kMostRequests = 2 * kWarpSize;
  // Were they all one request's, each of its tiles would read its keys.
  constexpr int kMostSpareRows = 8 * kShortTileRows;
  if (is_short(problem)) return true;
  if (problem.batch_invariant || problem.empty()) return false;
  if (problem.requests > kMostRequests || most_tile_keys(problem) > kMostKeys) return false;
  if (tiles_of(problem) > kMostTiles &&
      tiles_of(problem) * most_tile_keys(problem) > kMostKeysOfMoreTiles)
    return false;
  const int rows = problem.tokens * problem.group;
  if (!problem.packed) return rows <= kShortTileRows;
  return rows <= problem.requests * kShortTileRows &&
         (problem.tokens - problem.requests) * problem.group <= kMostSpareRows;
}

}  // namespace merganser::attention::paged::sm90
