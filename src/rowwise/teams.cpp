#include "rowwise/teams.h"

#include <algorithm>
#include <bit>

namespace merganser::rowwise {
namespace {

constexpr int kWarp = 32;
constexpr int kLeastBlockThreads = 128;
// Several small blocks on a multiprocessor overlap their waits better than one large one.
constexpr int kClusterBlockThreads = 256;
// Eight lanes read whole 128-byte lines.
constexpr int kLeastLanes = 8;

}  // namespace

Teams choose_teams(RowShape shape, std::initializer_list<const Rows*> operands,
                   std::initializer_list<const Rows*> weights, const TeamLimits& limits) {
  const Rows& anchor = **operands.begin();
  const int slack = anchor.rows_aligned(16) ? 0 : kVectorWidth - 1;
  const int row_vectors = ceil_div(shape.columns + slack, kVectorWidth);

  const auto aligned = [](const Rows* rows) { return !*rows || rows->rows_aligned(16); };
  const auto same_dtype = [&](const Rows* rows) { return !*rows || rows->dtype == anchor.dtype; };
  Teams teams{};
  teams.held = std::ranges::all_of(operands, same_dtype) ? anchor.dtype : DType::float32;
  teams.regular = shape.columns % kVectorWidth == 0 && std::ranges::all_of(operands, aligned) &&
                  std::ranges::all_of(weights, aligned);

  teams.vectors = std::clamp(static_cast<int>(std::bit_floor<unsigned>(row_vectors / kLeastLanes)),
                             1, limits.vectors);
  const auto team_threads = [&] { return ceil_div(row_vectors, teams.vectors); };
  // With few rows, spread each more thinly, until the card is full.
  const auto card_threads = std::int64_t{limits.multiprocessors} * kMaxBlockThreads;
  while (teams.vectors > 1 && std::int64_t{shape.rows} * team_threads() < card_threads / 2 &&
         2 * team_threads() <= kMaxBlockThreads) {
    teams.vectors /= 2;
  }

  const auto blocks_of = [&](int threads) {
    return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(team_threads(), threads)));
  };
  teams.blocks = blocks_of(kMaxBlockThreads);
  if (teams.blocks > 1 && !limits.resident) teams.blocks = blocks_of(kClusterBlockThreads);
  teams.blocks = std::min(teams.blocks, limits.cluster_blocks);
  teams.passes = ceil_div(team_threads(), teams.blocks * kMaxBlockThreads);

  const int threads = ceil_div(team_threads(), teams.blocks * teams.passes);
  teams.threads = threads <= kWarp ? static_cast<int>(std::bit_ceil<unsigned>(threads))
                                   : ceil_div(threads, kWarp) * kWarp;
  teams.teams_per_block = teams.blocks > 1 ? 1 : ceil_div(kLeastBlockThreads, teams.threads);
  teams.rows_ahead = teams.passes > 1 ? 0 : ceil_div(limits.columns_ahead, shape.columns);
  return teams;
}

}  // namespace merganser::rowwise
