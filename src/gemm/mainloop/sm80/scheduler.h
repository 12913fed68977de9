#pragma once

#include "gemm/common/product.h"

// Which tile of a product a block takes. The main loops see only the WorkTile.
namespace merganser::matmul::sm80 {

// The rows of one operand that a tile takes, in two halves that need not be neighbours.
struct TileRows {
  int first[2];
  int end;  // rows from here on are not read

  // The operand's row behind one of the tile's.
  template <int kRows>
  [[nodiscard]] MERGANSER_HOST_DEVICE int at(int row) const {
    return row < kRows / 2 ? first[0] + row : first[1] + (row - kRows / 2);
  }
};

struct WorkTile {
  int batch[2];
  TileRows a;
  TileRows b;  // with Product::pairs_halves, gates and then their ups
  int k;
};

// Every tile of a product. They go down a band of rows before they move right, so that those
// which run together find both operands in L2.
class TileScheduler {
 public:
  TileScheduler(const Product& product, int rows, int columns)
      : rows_(rows),
        columns_(columns),
        down_(ceil_div(product.m, rows)),
        across_(ceil_div(product.n, columns)),
        batches_(product.batches[0] * product.batches[1]) {}

  // A double, since it may be past any integer. A launch takes at most Product::kMaxExtent.
  [[nodiscard]] double count() const { return 1.0 * down_ * across_ * batches_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE unsigned size() const { return down_ * across_ * batches_; }

  [[nodiscard]] MERGANSER_HOST_DEVICE WorkTile work(const Product& product, unsigned index) const {
    const auto batch = static_cast<int>(index / (down_ * across_));
    const unsigned in_batch = index % (down_ * across_);
    const unsigned band_top = in_batch / across_ / kBand * kBand;
    const unsigned in_band = in_batch - band_top * across_;
    const unsigned height = down_ - band_top < kBand ? down_ - band_top : kBand;
    const int row = static_cast<int>(band_top + in_band % height) * rows_;
    const int column = static_cast<int>(in_band / height) * columns_;
    return {.batch = {batch / product.batches[1], batch % product.batches[1]},
            .a = {{row, row + rows_ / 2}, product.m},
            .b = product.pairs_halves
                     ? TileRows{{column / 2, product.n / 2 + column / 2}, product.n}
                     : TileRows{{column, column + columns_ / 2}, product.n},
            .k = product.k};
  }

 private:
  static constexpr unsigned kBand = 16;

  int rows_;
  int columns_;
  unsigned down_;
  unsigned across_;
  unsigned batches_;
};

}  // namespace merganser::matmul::sm80
