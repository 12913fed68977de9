#pragma once

#include "core/tensor_map.h"
#include "device/tma.cuh"
#include "gemm/hopper/ring.cuh"
#include "gemm/refusals.h"

namespace merganser::matmul::hopper {

// Loads one operand's part of each stage, as one or more TMA boxes. Two blocks that share the
// operand each load every other box, for both.
class OperandLoader {
 public:
  struct Shape {
    int rows;       // of the operand
    int tile_rows;  // of its part of a stage
    bool shared;
    bool halves;  // whether a tile takes half of its rows from each half of the operand
  };

  OperandLoader(const Product& p, const Matrix& operand, Shape shape)
      : map_{},
        depth_(kStepBytes / size_of(operand.dtype)),
        gap_(shape.halves ? (shape.rows - shape.tile_rows) / 2 : 0),
        shared_(shape.shared) {
    const Major major = major_of(operand, shape.rows, p.k);
    transposed_ = major == Major::rows;
    box_rows_ = transposed_ ? kGroupRows : shape.tile_rows / (shape.shared || shape.halves ? 2 : 1);
    boxes_ = ceil_div(shape.tile_rows, box_rows_);
    // Rows that are not loaded give sums that are not written.
    if (!transposed_ && boxes_ == 1) box_rows_ = std::min(box_rows_, ceil_div(shape.rows, 8) * 8);
    if (p.k == 0) return;
    map_ = gpu::make_tensor_map(
        as_stored(operand, major),
        {p.batches[0], p.batches[1], transposed_ ? p.k : shape.rows,
         transposed_ ? shape.rows : p.k},
        {1, 1, transposed_ ? depth_ : box_rows_, transposed_ ? box_rows_ : depth_},
        gpu::Swizzle::rows_of_128_bytes, DEV_FETCH);
  }

  [[nodiscard]] __host__ __device__ bool transposed() const { return transposed_; }
  [[nodiscard]] __device__ int stage_bytes() const { return boxes_ * box_rows_ * kStepBytes; }
  __device__ void prefetch_map() const { device::tma::prefetch_map(map_); }

  __device__ void load(char (*to)[kStepBytes], const int (&batch)[2], int row, int step, Seat seat,
                       std::uint32_t barrier) const {
#pragma unroll 1
    for (int box = shared_ ? seat.sharer : 0; box < boxes_; box += shared_ ? 2 : 1) {
      const int first = row + box * box_rows_ + (2 * box >= boxes_ ? gap_ : 0);
      const int k = step * depth_;
      const device::tma::Corner corner{
          {batch[0], batch[1], transposed_ ? k : first, transposed_ ? first : k}};
      if (shared_) {
        device::tma::load_to_blocks(to + box * box_rows_, map_, corner, barrier,
                                    0b11 << 2 * seat.split);
      } else {
        device::tma::load(to + box * box_rows_, map_, corner, barrier);
      }
    }
  }

 private:
  CUtensorMap map_;
  int depth_;
  int gap_;
  int box_rows_;
  int boxes_;
  bool shared_;
  bool transposed_;
};

}  // namespace merganser::matmul::hopper
