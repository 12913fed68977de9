#include "attention/paged/scheduler.h"

#include <algorithm>
#include <cstdint>

namespace merganser::attention::paged {
namespace {

// No tile of so few keys is worth a second launch.
constexpr int kKeysNeverSplit = 256;

int fixed_splits(const Problem& problem) {
  const int keys = std::min(problem.max_keys, problem.window + problem.tokens);
  if (problem.batch_invariant)
    return std::clamp(ceil_div(keys, kKeysPerFixedSplit), 1, kMaxFixedSplits);
  return keys <= kKeysNeverSplit ? 1 : 0;
}

int rows_to_split(const Problem& problem) {
  return std::min(problem.tokens, kMaxQueriesToSplit) * problem.group;
}

std::int64_t partial_rows(const Problem& problem) {
  const int splits = fixed_splits(problem);
  if (splits == 1 || problem.empty()) return 0;
  if (splits > 1)
    return std::int64_t{problem.requests} * splits * problem.key_heads * rows_to_split(problem);

  constexpr int kBlockRows = 64;
  constexpr int kLeastTileRows = 16;
  constexpr int kLeastSplitKeys = 64;
  const int rows = problem.tokens * problem.group;
  const std::int64_t row_tiles =
      std::int64_t{ceil_div(rows, kLeastTileRows)} * (problem.packed ? 1 : problem.requests) +
      (problem.packed ? problem.entries() : 0);
  const std::int64_t card = 160 * kLatentValueSize / std::clamp(problem.value_size, 128, 512);
  const std::int64_t tiles = std::min(std::min(row_tiles, card) * problem.key_heads, card);
  const std::int64_t blocks = std::min(tiles * ceil_div(problem.max_keys, kLeastSplitKeys), card);
  // A worker shares at most its first tile and its last.
  return 2 * blocks * std::min(rows, kBlockRows);
}

}  // namespace

std::size_t workspace_size(const Problem& problem) {
  return partial_rows(problem) * (problem.value_size + 1) * sizeof(float);
}

Plan make_plan(const Problem& problem, Tiling tiling, const Context& context) {
  const int splits = fixed_splits(problem);
  const std::int64_t rows = partial_rows(problem);
  const int head_stride =
      splits == 0 ? std::min(tiling.rows, problem.tokens * problem.group) : rows_to_split(problem);
  const int split_stride = head_stride * (splits == 0 ? tiling.members : problem.key_heads);
  if (splits == 0)
    tiling.workers =
        static_cast<int>(std::clamp<std::int64_t>(rows / 2 / split_stride, 1, tiling.workers));
  auto* partial_out = static_cast<float*>(context.workspace);
  return {.tiling = tiling,
          .by_rows = Divisor(tiling.rows),
          .by_keys = Divisor(tiling.keys),
          .by_members = Divisor(tiling.members),
          .head_groups = problem.key_heads / tiling.members,
          .fixed_splits = splits,
          .partial_out = partial_out,
          .partial_maxima = partial_out + rows * problem.value_size,
          .head_stride = head_stride,
          .split_stride = split_stride};
}

}  // namespace merganser::attention::paged
