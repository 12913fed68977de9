#pragma once

#include <algorithm>
#include <array>

#include "core/divisor.h"
#include "gemm/grouped/problem.h"
#include "gemm/mainloop/sm90/config.h"

// How a group's output divides into units of work. A unit is a tile for each block of a cluster.
namespace merganser::matmul::grouped::sm90 {

using namespace matmul::sm90;

// Which operand the two blocks of a cluster multicast.
enum class Multicast : int { none, a, b };  // NOLINT(performance-enum-size): a word of a WorkTile

// The swap-AB tile of at most this many rows is as tall as it needs to be, in slices.
inline constexpr int kSwapAbRows = 160;
inline constexpr int kSwapAbColumns = 256;
inline constexpr int kSliceRows = 16;

struct TilePlace {
  int row;   // within the group
  int rows;  // how many lie inside it; none, for the second block of a very short swap-AB stack
  int column;
  Multicast multicast;
};

// Two blocks take tiles one above the other, which multicast the larger operand. Swap-AB tiles
// divide a group's rows evenly. With others, a last row of tiles that makes no stack goes to pairs
// side by side. Units are numbered down the columns of a band, so that those which run at once read
// the same weights.
class GroupTiler {
 public:
  // Without `stacks`, all pairs lie side by side.
  GroupTiler(const Product& p, const Tiling& tiling, bool stacks)
      : tile_rows_(tiling.rows),
        tile_columns_(p.pairs_halves ? tiling.columns / 2 : tiling.columns),
        across_(ceil_div(p.pairs_halves ? p.n / 2 : p.n, tile_columns_)),
        paired_(tiling.multicast_blocks() > 1),
        stacks_(stacks || !paired_),
        stack_rows_(tiling.rows * tiling.multicast_blocks()),
        swap_ab_(tiling.rows == kSwapAbRows),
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
    const auto tile = [&](int row, int tile_rows, int column, Multicast multicast) {
      return TilePlace{row, std::max(std::min(rows - row, tile_rows), 0), column * tile_columns_,
                       multicast};
    };
    if (index >= stacked)
      return tile(stacks * stack_rows_ + (index - stacked) * tile_rows_, tile_rows_, left + rank,
                  Multicast::a);
    const int right = index >= height ? 1 : 0;
    const int stack = first_stack + index - right * height;
    const Multicast multicast = paired_ ? Multicast::b : Multicast::none;
    if (!swap_ab_)
      return tile(stack * stack_rows_ + rank * tile_rows_, tile_rows_, left + right, multicast);
    const int blocks = paired_ ? 2 : 1;
    const int slices = ceil_div(rows, blocks * kSliceRows);  // for each block
    const int own = slices / stacks + (stack < slices % stacks ? 1 : 0);
    const int above = slices / stacks * stack + std::min(stack, slices % stacks);
    return tile((above * blocks + rank * own) * kSliceRows, own * kSliceRows, left + right,
                multicast);
  }

 private:
  static constexpr int kBandRows = 2048;

  struct RowsOfTiles {
    int stacks;
    int singles;
  };

  [[nodiscard]] MERGANSER_HOST_DEVICE RowsOfTiles rows_of_tiles(int rows) const {
    const int most_padding = (swap_ab_ ? stack_rows_ : tile_rows_) - 1;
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
  bool swap_ab_;
  int band_stacks_;
  Divisor by_stack_rows_;
  Divisor by_tile_rows_;
};

// The RowTiles that the kernel is built for.
inline constexpr auto kTiles =
    std::to_array<TileShape>({{128, 256}, {128, 128}, {64, 128}, {64, 64}});
// A block of 128 columns has one scale, so a tile with a gate and an up is 256 wide.
inline constexpr auto kFloat8Tiles = std::to_array<TileShape>({{128, 256}, {64, 256}});

// The grouped axis must be the one that strides, for TMA's windows and for gathering alike.
Refusal layout_refusal(const GroupedProduct& grouped);

// product.tiling if that is set. The host cannot see the groups, so it goes by their mean size.
MERGANSER_API Tiling choose_tiling(const GroupedProduct& grouped, const Fusion& fusion,
                                   int multiprocessors);

MERGANSER_API GroupTiler make_tiler(const GroupedProduct& grouped, const Tiling& tiling);

// However the rows fall into groups, there are no more units of work than this.
MERGANSER_API std::int64_t most_units(const GroupedProduct& grouped, const Tiling& tiling);

}  // namespace merganser::matmul::grouped::sm90
