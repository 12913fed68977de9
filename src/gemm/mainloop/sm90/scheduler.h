#pragma once

#include "core/divisor.h"
#include "gemm/common/product.h"

// Which tiles a block takes, and in what order. The main loop and the epilogue know only a
// WorkTile.
namespace merganser::matmul::sm90 {

// An output tile and its range of K tiles.
struct WorkTile {
  int batch[2];
  int row;
  int column;   // with Product::pairs_halves, in the first half
  int row_end;  // rows from here on are not written
  int first_k_tile;
  int k_tiles;
};

// A block's place in its cluster. Those that multicast to each other have neighbouring ranks.
struct ClusterCoord {
  int multicast_rank;
  int split;

  MERGANSER_HOST_DEVICE ClusterCoord(const Tiling& tiling, unsigned rank)
      : multicast_rank(static_cast<int>(rank & (tiling.multicast_blocks() - 1))),
        split(static_cast<int>(rank >> (tiling.multicast_blocks() - 1))) {}
};

// A static persistent schedule with a swizzled order: clusters stride over the tiles, which are
// numbered down the columns of a band of rows. Those that run at once so cover an area that is
// about square, and find most of their operands in L2.
class TileScheduler {
 public:
  TileScheduler(const Product& p, const Tiling& tiling, int k_tiles)
      : tiling_(tiling),
        m_(p.m),
        k_tiles_(k_tiles),
        tile_columns_(p.pairs_halves ? tiling.columns / 2 : tiling.columns) {
    const int down = ceil_div(p.m, tiling.rows * tiling.cluster_rows);
    across_ = ceil_div(p.pairs_halves ? p.n / 2 : p.n, tile_columns_ * tiling.cluster_columns);
    const int most = kBandRows / (tiling.rows * tiling.cluster_rows);
    height_ = ceil_div(down, ceil_div(down, most));
    last_band_ = (down - 1) / height_;
    per_batch_ = Divisor(down * across_);
    per_band_ = Divisor(height_ * across_);
    per_column_ = Divisor(height_);
    per_last_column_ = Divisor(down - last_band_ * height_);
    inner_batches_ = Divisor(p.batches[1]);
    splits_ = Divisor(tiling.splits);
    cluster_tiles_ = static_cast<unsigned>(p.batches[0] * p.batches[1]) * down * across_;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE unsigned cluster_tiles() const { return cluster_tiles_; }

  // All that it takes to start the main loop.
  [[nodiscard]] MERGANSER_HOST_DEVICE int k_tiles(unsigned /*index*/, ClusterCoord coord) const {
    return first_k_tile_of(coord.split + 1) - first_k_tile_of(coord.split);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE WorkTile work(unsigned index, ClusterCoord coord) const {
    const unsigned batch = per_batch_.quotient(index);
    const unsigned in_batch = per_batch_.remainder(index);
    const unsigned band = per_band_.quotient(in_batch);
    const unsigned in_band = per_band_.remainder(in_batch);
    const Divisor per_column = band == last_band_ ? per_last_column_ : per_column_;
    const int down = static_cast<int>(band * height_ + per_column.remainder(in_band));
    int across = static_cast<int>(per_column.quotient(in_band));
    // Every other band goes backwards, to start on the columns that are still in L2.
    if (band % 2 != 0) across = across_ - 1 - across;

    const bool stacked = tiling_.cluster_rows > 1;
    return {
        .batch = {static_cast<int>(inner_batches_.quotient(batch)),
                  static_cast<int>(inner_batches_.remainder(batch))},
        .row = (down * tiling_.cluster_rows + (stacked ? coord.multicast_rank : 0)) * tiling_.rows,
        .column = (across * tiling_.cluster_columns + (stacked ? 0 : coord.multicast_rank)) *
                  tile_columns_,
        .row_end = m_,
        .first_k_tile = first_k_tile_of(coord.split),
        .k_tiles = k_tiles(index, coord),
    };
  }

 private:
  static constexpr int kBandRows = 2048;

  [[nodiscard]] MERGANSER_HOST_DEVICE int first_k_tile_of(int split) const {
    return static_cast<int>(splits_.quotient(k_tiles_ * split));
  }

  Tiling tiling_;
  int m_;
  int k_tiles_;
  int tile_columns_;
  int across_;
  int height_;
  unsigned last_band_;
  unsigned cluster_tiles_;
  Divisor per_batch_, per_band_, per_column_, per_last_column_, inner_batches_, splits_;
};

}  // namespace merganser::matmul::sm90
