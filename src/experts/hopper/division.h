#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "experts/grouped.h"
#include "gemm/hopper/tilings.h"

// How a group's sums divide into units of work. A unit is a tile for each block of a cluster.
namespace merganser::experts::hopper {

using matmul::Tiling;

// Which operand the two blocks of a cluster have in common.
enum class Sharing : int { none, a, b };

struct TilePlace {
  int row;  // within the group
  int column;
  Sharing sharing;
};

// Two blocks take tiles one above the other, which share the larger operand. The rows that do not
// fill such a stack go to pairs of tiles side by side, so a group costs less than a warpgroup's
// rows of padding. Units are numbered down the columns of a band, so that those which run at once
// read the same weights.
class Division {
 public:
  // Without `stacks`, all pairs lie side by side.
  Division(const matmul::Product& p, const Tiling& tiling, bool stacks)
      : tile_rows_(tiling.rows),
        tile_columns_(p.pairs_halves ? tiling.columns / 2 : tiling.columns),
        across_(ceil_div(p.pairs_halves ? p.n / 2 : p.n, tile_columns_)),
        paired_(tiling.sharers() > 1),
        stacks_(stacks || !paired_),
        stack_rows_(tiling.rows * tiling.sharers()),
        // Side by side, a short tile costs half a unit; in a stack, its block waits for the other.
        most_padding_(paired_ ? matmul::hopper::kGroupRows - 1 : tiling.rows - 1),
        band_stacks_(kBandRows / stack_rows_),
        by_stack_rows_(stack_rows_),
        by_tile_rows_(tile_rows_) {}

  template <typename Count = int>
  [[nodiscard]] MERGANSER_HOST_DEVICE Count units(int rows) const {
    const auto [stacks, singles] = rows_of_tiles(rows);
    return Count{stacks} * across_ + Count{singles} * ceil_div(across_, 2);
  }

  // The tile of block `rank`. It may lie beyond the last column.
  [[nodiscard]] MERGANSER_HOST_DEVICE TilePlace place(int rows, int unit, int rank) const {
    const auto [stacks, singles] = rows_of_tiles(rows);
    const int last_band = std::max(stacks - 1, 0) / band_stacks_;
    const int band = std::min(unit / across_ / band_stacks_, last_band);
    const int first_stack = band * band_stacks_;
    const int height = std::min(stacks - first_stack, band_stacks_);
    const int per_column_pair = 2 * height + (band == last_band ? singles : 0);
    const int in_band = unit - first_stack * across_;
    const int left = in_band / per_column_pair * 2;
    const int index = in_band % per_column_pair;
    const int stacked = left + 1 < across_ ? 2 * height : height;
    if (index >= stacked) {
      return {stacks * stack_rows_ + (index - stacked) * tile_rows_, (left + rank) * tile_columns_,
              Sharing::a};
    }
    const int right = index >= height ? 1 : 0;
    return {(first_stack + index - right * height) * stack_rows_ + rank * tile_rows_,
            (left + right) * tile_columns_, paired_ ? Sharing::b : Sharing::none};
  }

 private:
  static constexpr int kBandRows = 2048;

  struct RowsOfTiles {
    int stacks;
    int singles;
  };

  [[nodiscard]] MERGANSER_HOST_DEVICE RowsOfTiles rows_of_tiles(int rows) const {
    const int stacks =
        stacks_ ? static_cast<int>(by_stack_rows_.quotient(rows + most_padding_)) : 0;
    const int rest = std::max(rows - stacks * stack_rows_, 0);
    return {stacks, static_cast<int>(by_tile_rows_.quotient(rest + tile_rows_ - 1))};
  }

  int tile_rows_;
  int tile_columns_;
  int across_;
  bool paired_;
  bool stacks_;
  int stack_rows_;
  int most_padding_;
  int band_stacks_;
  Divisor by_stack_rows_;
  Divisor by_tile_rows_;
};

}  // namespace merganser::experts::hopper
