#pragma once

#include "core/tensor_map.h"
#include "device/tma.cuh"
#include "gemm/hopper/ring.cuh"
#include "gemm/refusals.h"

namespace merganser::matmul::hopper {

// Loads one operand's part of each stage, as one or more TMA boxes. Two blocks that share the
// operand each load every other box, for both.
class OperandLoader {
  struct Boxes {
    int count;
    int rows;
    int depth;
    int gap;  // rows skipped before the second half of them
    int shared;
    int transposed;
  };

 public:
  struct Shape {
    int rows;       // of the operand
    int tile_rows;  // of its part of a stage
    bool shared;
    bool halves;  // whether a tile takes half of its rows from each half of the operand
  };

  OperandLoader(const Product& p, const Matrix& operand, Shape shape) : map_{} {
    const Major major = major_of(operand, shape.rows, p.k);
    const bool transposed = major == Major::rows;
    const int depth = kStepBytes / size_of(operand.dtype);
    int rows = transposed ? kGroupRows : shape.tile_rows / (shape.shared || shape.halves ? 2 : 1);
    const int count = ceil_div(shape.tile_rows, rows);
    // Rows that are not loaded give sums that are not written.
    if (!transposed && count == 1) rows = std::min(rows, ceil_div(shape.rows, 8) * 8);
    boxes_ = {.count = count,
              .rows = rows,
              .depth = depth,
              .gap = shape.halves ? (shape.rows - shape.tile_rows) / 2 : 0,
              .shared = shape.shared,
              .transposed = transposed};
    if (p.k == 0) return;
    map_ = gpu::make_tensor_map(
        as_stored(operand, major),
        {p.batches[0], p.batches[1], transposed ? p.k : shape.rows, transposed ? shape.rows : p.k},
        {1, 1, transposed ? depth : rows, transposed ? rows : depth},
        gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
  }

  // A walk along K.
  class Cursor {
   public:
    __device__ Cursor(const OperandLoader& loader, const Work& work, int row, Seat seat)
        : map_(loader.map_),
          boxes_(loader.boxes_),
          batch_{work.batch[0], work.batch[1]},
          row_(row),
          k_(work.first_step * boxes_.depth),
          first_box_(boxes_.shared ? seat.sharer : 0),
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
          device::tma::load_to_blocks(to + box * boxes_.rows, map_, corner, barrier, ranks_);
        } else {
          device::tma::load(to + box * boxes_.rows, map_, corner, barrier);
        }
      }
      k_ += boxes_.depth;
    }

   private:
    const CUtensorMap& map_;
    Boxes boxes_;
    int batch_[2];
    int row_;
    int k_;
    int first_box_;
    std::uint16_t ranks_;
  };

  [[nodiscard]] __device__ Cursor start(const Work& work, int row, Seat seat) const {
    return {*this, work, row, seat};
  }
  __device__ void prefetch_map() const { device::tma::prefetch_map(map_); }

 private:
  CUtensorMap map_;
  Boxes boxes_;
};

}  // namespace merganser::matmul::hopper
