#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "experts/grouped.h"
#include "gemm/hopper/tilings.h"

// How a group's sums divide into units of work. A unit is a tile for each block of a cluster.
namespace merganser::experts::hopper {

using matmul::Tiling;

// Which operand the two blocks of a cluster have in common.
enum class Sharing : int { none, a, b };  // NOLINT(performance-enum-size): a word of a Task

// The tile of at most this many rows is as tall as it needs to be, in slices.
inline constexpr int kFittedRows = 160;
inline constexpr int kFittedColumns = 256;
inline constexpr int kSliceRows = 16;

struct TilePlace {
  int row;   // within the group
  int rows;  // how many lie inside it; none, for the second block of a very short fitted stack
  int column;
  Sharing sharing;
};

// Two blocks take tiles one above the other, which share the larger operand. Fitted tiles divide a
// group's rows evenly. With others, a last row of tiles that makes no stack goes to pairs side by
// side. Units are numbered down the columns of a band, so that those which run at once read the
// same weights.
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
        fitted_(tiling.rows == kFittedRows),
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
    const auto tile = [&](int row, int tile_rows, int column, Sharing sharing) {
      return TilePlace{row, std::max(std::min(rows - row, tile_rows), 0), column * tile_columns_,
                       sharing};
    };
    if (index >= stacked)
      return tile(stacks * stack_rows_ + (index - stacked) * tile_rows_, tile_rows_, left + rank,
                  Sharing::a);
    const int right = index >= height ? 1 : 0;
    const int stack = first_stack + index - right * height;
    const Sharing sharing = paired_ ? Sharing::b : Sharing::none;
    if (!fitted_)
      return tile(stack * stack_rows_ + rank * tile_rows_, tile_rows_, left + right, sharing);
    const int blocks = paired_ ? 2 : 1;
    const int slices = ceil_div(rows, blocks * kSliceRows);  // for each block
    const int own = slices / stacks + (stack < slices % stacks ? 1 : 0);
    const int above = slices / stacks * stack + std::min(stack, slices % stacks);
    return tile((above * blocks + rank * own) * kSliceRows, own * kSliceRows, left + right,
                sharing);
  }

 private:
  static constexpr int kBandRows = 2048;

  struct RowsOfTiles {
    int stacks;
    int singles;
  };

  [[nodiscard]] MERGANSER_HOST_DEVICE RowsOfTiles rows_of_tiles(int rows) const {
    const int most_padding = (fitted_ ? stack_rows_ : tile_rows_) - 1;
    const int stacks = stacks_ ? static_cast<int>(by_stack_rows_.quotient(rows + most_padding)) : 0;
    const int rest = std::max(rows - stacks * stack_rows_, 0);
    return {stacks, static_cast<int>(by_tile_rows_.quotient(rest + tile_rows_ - 1))};
  }

  int tile_rows_;
  int tile_columns_;
  int across_;
  bool paired_;
  bool stacks_;
  int stack_rows_;
  bool fitted_;
  int band_stacks_;
  Divisor by_stack_rows_;
  Divisor by_tile_rows_;
};

}  // namespace merganser::experts::hopper
