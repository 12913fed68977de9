#include "rowwise/teams.h"

#include <algorithm>
#include <bit>

namespace merganser::rowwise {
namespace {

int power_of_two_from(int least) { return static_cast<int>(std::bit_ceil<unsigned>(least)); }

// How many vectors a team must span, if its first one is at a multiple of `alignment` elements.
int vectors_to_span(int columns, int alignment) {
  return std::max((columns + alignment) / kVectorWidth - 1, 1);
}

// An irregular row's vectors start at a cache line, unless that would take another warp.
int choose_alignment(int columns, bool regular) {
  constexpr int kLine = 64;
  const auto warps = [&](int alignment) {
    return ceil_div(vectors_to_span(columns, alignment), kWarpSize * kMaxVectors);
  };
  return !regular && warps(kVectorWidth) > 1 && warps(kLine) == warps(kVectorWidth) ? kLine
                                                                                    : kVectorWidth;
}

// Short rows and few rows are spread thinly, a vector to a thread.
int choose_vectors(int rows, int row_vectors, bool regular, const TeamLimits& limits) {
  // Past this, at least four lanes read side by side: the 64 bytes that memory delivers.
  constexpr int kShortRow = 2 * kMaxVectors;
  const bool is_short = row_vectors <= (regular ? kShortRow : kWarpSize);
  const bool are_few =
      row_vectors <= limits.lone_block_threads &&
      std::int64_t{rows} * row_vectors <= std::int64_t{limits.multiprocessors} * kMaxBlockThreads;
  return is_short || are_few ? 1 : kMaxVectors;
}

int choose_rows_ahead(const Teams& teams, int columns, const TeamLimits& limits) {
  // Of each input. Much less is no lead, and at twice this, lines are evicted before they are read.
  constexpr int kBytesAhead = 4 << 20;
  // Lone blocks keep memory busy by themselves, but it serves two inputs better in this order.
  const bool pays = teams.blocks > 1 || (limits.two_inputs && teams.threads > kWarpSize);
  return pays && teams.passes == 1 ? ceil_div(kBytesAhead / size_of(teams.held), columns) : 0;
}

}  // namespace

Teams choose_teams(RowShape shape, std::initializer_list<const Rows*> operands,
                   std::initializer_list<const Rows*> weights, const TeamLimits& limits) {
  const auto all = [](std::initializer_list<const Rows*> list, auto holds) {
    return std::ranges::all_of(list, [&](const Rows* rows) { return !*rows || holds(*rows); });
  };
  const DType dtype = (*operands.begin())->dtype;
  const auto aligned = [](const Rows& rows) { return rows.rows_aligned(16); };
  const auto contiguous = [](const Rows& rows) { return rows.stride[2] == 1; };

  Teams teams{};
  teams.held =
      all(operands, [&](const Rows& rows) { return rows.dtype == dtype; }) ? dtype : DType::float32;
  teams.regular =
      shape.columns % kVectorWidth == 0 && all(operands, aligned) && all(weights, aligned);
  teams.contiguous = shape.empty() || shape.columns == 1 ||
                     (all(operands, contiguous) && all(weights, contiguous));
  teams.alignment = choose_alignment(shape.columns, teams.regular);
  const int row_vectors = vectors_to_span(shape.columns, teams.alignment);
  teams.vectors = choose_vectors(shape.rows, row_vectors, teams.regular, limits);

  // An irregular row's ends go to the lanes of the first warp, an element to each.
  const int least_threads = teams.regular ? 1 : std::min(shape.columns, kWarpSize);
  const int team_threads = std::max(ceil_div(row_vectors, teams.vectors), least_threads);
  const int small_blocks = power_of_two_from(ceil_div(team_threads, kSmallBlockThreads));
  teams.blocks =
      team_threads <= limits.lone_block_threads ? 1 : std::min(small_blocks, limits.cluster_blocks);
  teams.passes = ceil_div(team_threads, teams.blocks * limits.block_threads);
  const int threads = ceil_div(team_threads, teams.blocks * teams.passes);
  const bool packed = threads <= kWarpSize;
  teams.threads = packed ? power_of_two_from(threads) : ceil_div(threads, kWarpSize) * kWarpSize;
  teams.teams_per_block = packed ? limits.packed_block_threads / teams.threads : 1;
  teams.rows_ahead = choose_rows_ahead(teams, shape.columns, limits);
  return teams;
}

}  // namespace merganser::rowwise
