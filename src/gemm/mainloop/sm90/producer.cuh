#pragma once

#include <algorithm>

#include "core/tensor_map.h"
#include "device/sm90/tma.cuh"
#include "gemm/common/refusals.h"
#include "gemm/mainloop/sm90/pipeline.cuh"

namespace merganser::matmul::sm90 {

// How one operand's part of a stage divides into TMA boxes. With multicast, each of two blocks
// loads every other box, for both.
struct TmaBoxes {
  struct Shape {
    int rows;       // of the operand
    int tile_rows;  // of its part of a stage
    bool multicast;
    bool halves;  // whether a tile takes half of its rows from each half of the operand
  };

  int count;
  int rows;
  int tile_k;
  int gap;  // rows skipped before the second half of them
  int multicast;
  int transposed;

  TmaBoxes(const Product& p, const Matrix& operand, Shape shape)
      : tile_k(kTileKBytes / size_of(operand.dtype)),
        gap(shape.halves ? (shape.rows - shape.tile_rows) / 2 : 0),
        multicast(shape.multicast),
        transposed(major_of(operand, shape.rows, p.k) == Major::mn) {
    rows =
        transposed ? kWarpgroupRows : shape.tile_rows / (shape.multicast || shape.halves ? 2 : 1);
    count = ceil_div(shape.tile_rows, rows);
    // Rows that are not loaded give results that are not written.
    if (!transposed && count == 1) rows = std::min(rows, ceil_div(shape.rows, 8) * 8);
  }

  [[nodiscard]] CUtensorMap map(const Product& p, const Matrix& operand, int operand_rows) const {
    if (p.k == 0) return {};
    return gpu::make_tensor_map(as_stored(operand, transposed ? Major::mn : Major::k),
                                {p.batches[0], p.batches[1], transposed ? p.k : operand_rows,
                                 transposed ? operand_rows : p.k},
                                {1, 1, transposed ? tile_k : rows, transposed ? rows : tile_k},
                                gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
  }
};

// One thread's TMA loads along K, of an operand's rows from `row` on.
class OperandLoader {
 public:
  __device__ OperandLoader(const CUtensorMap& map, const TmaBoxes& boxes, const WorkTile& work,
                           int row, ClusterCoord coord)
      : map_(&map),
        boxes_(boxes),
        batch_{work.batch[0], work.batch[1]},
        row_(row),
        k_(work.first_k_tile * boxes.tile_k),
        first_box_(boxes.multicast ? coord.multicast_rank : 0),
        ranks_(0b11 << 2 * coord.split) {}

  [[nodiscard]] __device__ int stage_bytes() const {
    return boxes_.count * boxes_.rows * kTileKBytes;
  }

  __device__ void load_next(char (*to)[kTileKBytes], std::uint32_t barrier) {
#pragma unroll 1
    for (int box = first_box_; box < boxes_.count; box += 1 + boxes_.multicast) {
      const int first = row_ + box * boxes_.rows + (2 * box >= boxes_.count ? boxes_.gap : 0);
      const device::tma::Coordinates corner{
          {batch_[0], batch_[1], boxes_.transposed ? k_ : first, boxes_.transposed ? first : k_}};
      if (boxes_.multicast) {
        device::tma::load_multicast(to + box * boxes_.rows, *map_, corner, barrier, ranks_);
      } else {
        device::tma::load(to + box * boxes_.rows, *map_, corner, barrier);
      }
    }
    k_ += boxes_.tile_k;
  }

 private:
  const CUtensorMap* map_;
  TmaBoxes boxes_;
  int batch_[2];
  int row_;
  int k_;
  int first_box_;
  std::uint16_t ranks_;
};

}  // namespace merganser::matmul::sm90
