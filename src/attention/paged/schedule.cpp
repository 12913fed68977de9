#include "attention/paged/schedule.h"

#include <algorithm>
#include <cstdint>

namespace merganser::attention::paged {
namespace {

// No tile of so few keys is worth a second launch.
constexpr int kKeysNeverCut = 256;

int fixed_parts(const Problem& problem) {
  const int keys = std::min(problem.max_keys, problem.window + problem.tokens);
  if (problem.batch_invariant)
    return std::clamp(ceil_div(keys, kKeysOfFixedPart), 1, kMaxFixedParts);
  return keys <= kKeysNeverCut ? 1 : 0;
}

int rows_to_cut(const Problem& problem) {
  return std::min(problem.tokens, kMaxQueriesToCut) * problem.group;
}

std::int64_t partial_rows(const Problem& problem) {
  const int parts = fixed_parts(problem);
  if (parts == 1 || problem.empty()) return 0;
  if (parts > 1)
    return std::int64_t{problem.requests} * parts * problem.key_heads * rows_to_cut(problem);

  constexpr int kBlockRows = 64;
  constexpr int kLeastTileRows = 16;
  constexpr int kLeastPieceKeys = 64;
  const int rows = problem.tokens * problem.group;
  const std::int64_t row_tiles =
      std::int64_t{ceil_div(rows, kLeastTileRows)} * (problem.packed ? 1 : problem.requests) +
      (problem.packed ? problem.entries() : 0);
  const std::int64_t card = 160 * kLatentValueSize / std::clamp(problem.value_size, 128, 512);
  const std::int64_t tiles = std::min(std::min(row_tiles, card) * problem.key_heads, card);
  const std::int64_t blocks = std::min(tiles * ceil_div(problem.max_keys, kLeastPieceKeys), card);
  // A worker shares at most its first tile and its last.
  return 2 * blocks * std::min(rows, kBlockRows);
}

}  // namespace

std::size_t workspace_size(const Problem& problem) {
  return partial_rows(problem) * (problem.value_size + 1) * sizeof(float);
}

Plan make_plan(const Problem& problem, Tiling tiling, const Context& context) {
  const int parts = fixed_parts(problem);
  const std::int64_t rows = partial_rows(problem);
  const int head_stride =
      parts == 0 ? std::min(tiling.rows, problem.tokens * problem.group) : rows_to_cut(problem);
  const int part_stride = head_stride * (parts == 0 ? tiling.members : problem.key_heads);
  if (parts == 0)
    tiling.workers =
        static_cast<int>(std::clamp<std::int64_t>(rows / 2 / part_stride, 1, tiling.workers));
  auto* partial_out = static_cast<float*>(context.workspace);
  return {.tiling = tiling,
          .by_rows = Divisor(tiling.rows),
          .by_keys = Divisor(tiling.keys),
          .by_members = Divisor(tiling.members),
          .head_groups = problem.key_heads / tiling.members,
          .fixed_parts = parts,
          .partial_out = partial_out,
          .partial_maxima = partial_out + rows * problem.value_size,
          .head_stride = head_stride,
          .part_stride = part_stride};
}

}  // namespace merganser::attention::paged
