#pragma once

#include "gemm/common/product.h"

namespace merganser::matmul::sm90 {

// About how many clusters of so many blocks run at once.
double resident_clusters(int blocks, double multiprocessors);

// Estimates how long a product takes with a tiling, leaving out what all tilings share.
class CostModel {
 public:
  CostModel(const Product& product, int multiprocessors);

  // Split-K is for products that would leave part of the card idle.
  [[nodiscard]] bool may_split(const Tiling& tiling) const;
  [[nodiscard]] double microseconds(const Tiling& tiling) const;

 private:
  [[nodiscard]] double cluster_tiles(const Tiling& tiling) const;
  [[nodiscard]] double k_tile_time(const Tiling& tiling, double busy_blocks, double load) const;

  double m_;
  double n_;
  double batches_;
  double k_tiles_;
  double bytes_;
  double multiprocessors_;
  bool a_transposed_;
  bool b_transposed_;
};

}  // namespace merganser::matmul::sm90
