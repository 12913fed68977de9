#pragma once

#include <algorithm>

#include "core/tensor_map.h"
#include "device/tma.cuh"
#include "gemm/hopper/ring.cuh"
#include "gemm/refusals.h"

namespace merganser::matmul::hopper {

// How one operand's part of a stage divides into TMA boxes. Two blocks that share the operand each
// load every other box, for both.
struct Boxes {
  struct Shape {
    int rows;       // of the operand
    int tile_rows;  // of its part of a stage
    bool shared;
    bool halves;  // whether a tile takes half of its rows from each half of the operand
  };

  int count;
  int rows;
  int depth;
  int gap;  // rows skipped before the second half of them
  int shared;
  int transposed;

  Boxes(const Product& p, const Matrix& operand, Shape shape)
      : depth(kStepBytes / size_of(operand.dtype)),
        gap(shape.halves ? (shape.rows - shape.tile_rows) / 2 : 0),
        shared(shape.shared),
        transposed(major_of(operand, shape.rows, p.k) == Major::rows) {
    rows = transposed ? kGroupRows : shape.tile_rows / (shape.shared || shape.halves ? 2 : 1);
    count = ceil_div(shape.tile_rows, rows);
    // Rows that are not loaded give sums that are not written.
    if (!transposed && count == 1) rows = std::min(rows, ceil_div(shape.rows, 8) * 8);
  }

  [[nodiscard]] CUtensorMap map(const Product& p, const Matrix& operand, int operand_rows) const {
    if (p.k == 0) return {};
    return gpu::make_tensor_map(as_stored(operand, transposed ? Major::rows : Major::depth),
                                {p.batches[0], p.batches[1], transposed ? p.k : operand_rows,
                                 transposed ? operand_rows : p.k},
                                {1, 1, transposed ? depth : rows, transposed ? rows : depth},
                                gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
  }
};

// One thread's walk along K, through an operand's rows from `row` on.
class OperandWalk {
 public:
  __device__ OperandWalk(const CUtensorMap& map, const Boxes& boxes, const Work& work, int row,
                         Seat seat)
      : map_(&map),
        boxes_(boxes),
        batch_{work.batch[0], work.batch[1]},
        row_(row),
        k_(work.first_step * boxes.depth),
        first_box_(boxes.shared ? seat.sharer : 0),
        ranks_(0b11 << 2 * seat.split) {}

  [[nodiscard]] __device__ int stage_bytes() const {
    return boxes_.count * boxes_.rows * kStepBytes;
  }

  __device__ void load_next(char (*to)[kStepBytes], std::uint32_t barrier) {
#pragma unroll 1
    for (int box = first_box_; box < boxes_.count; box += 1 + boxes_.shared) {
      const int first = row_ + box * boxes_.rows + (2 * box >= boxes_.count ? boxes_.gap : 0);
      const device::tma::Corner corner{
          {batch_[0], batch_[1], boxes_.transposed ? k_ : first, boxes_.transposed ? first : k_}};
      if (boxes_.shared) {
        device::tma::load_to_blocks(to + box * boxes_.rows, *map_, corner, barrier, ranks_);
      } else {
        device::tma::load(to + box * boxes_.rows, *map_, corner, barrier);
      }
    }
    k_ += boxes_.depth;
  }

 private:
  const CUtensorMap* map_;
  Boxes boxes_;
  int batch_[2];
  int row_;
  int k_;
  int first_box_;
  std::uint16_t ranks_;
};

}  // namespace merganser::matmul::hopper
