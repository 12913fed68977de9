#pragma once

#include "experts/hopper/task.cuh"
#include "gemm/hopper/operand.cuh"

// TMA loads of a matrix whose rows are cut into groups. It is described as a window of a box's rows
// that may start at any row. A box that is shifted partly out of its window reads zeros there, and
// so stops exactly where a group does.
namespace merganser::experts::hopper {

using Line = char[kStepBytes];

// `stored` has its groups' rows on kRowAxis.
inline CUtensorMap window_map(matmul::Matrix stored, int rows, int columns, int box_rows) {
  stored.stride[0] = 0;
  stored.stride[1] = stored.stride[matmul::kRowAxis];
  return gpu::make_tensor_map(stored, {1, rows, std::min(rows, box_rows), columns},
                              {1, 1, box_rows, kStepBytes / size_of(stored.dtype)},
                              gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
}

// One thread's loads of an operand. If two blocks share it, each loads every other box for both.
template <int kBoxRows>
class Windows {
 public:
  __device__ Windows(const CUtensorMap& map, int boxes, bool shared, int rank)
      : map_(&map), boxes_(boxes), shared_(shared), first_box_(shared ? rank : 0) {}

  [[nodiscard]] __device__ int stage_bytes() const { return boxes_ * kBoxRows * kStepBytes; }

  // With Cut::rows. Rows past the group would do no harm, but zeros cost no traffic and less power.
  __device__ void load_rows(Line* to, const Task& task, int column, std::uint32_t barrier) const {
    load(to, barrier, [&](int skipped) {
      const int row = task.row + skipped;
      const int shift = min(max(kBoxRows - (task.rows - skipped), 0), row);
      return device::tma::Corner{{0, row - shift, shift, column}};
    });
  }

  // With Cut::depth, where another group's NaN must not meet even a zero.
  __device__ void load_depth(Line* to, const Task& task, int step, int column,
                             std::uint32_t barrier) const {
    const int shift = step == 0 ? -task.lead : 0;
    const int window = task.first + step * kBoxRows - task.lead - shift;
    load(to, barrier,
         [&](int skipped) { return device::tma::Corner{{0, window, shift, column + skipped}}; });
  }

 private:
  template <typename CornerOf>
  __device__ void load(Line* to, std::uint32_t barrier, CornerOf&& corner_of) const {
#pragma unroll 1
    for (int box = first_box_; box < boxes_; box += shared_ ? 2 : 1) {
      const int skipped = box * kBoxRows;
      if (shared_) {
        device::tma::load_to_blocks(to + skipped, *map_, corner_of(skipped), barrier, 0b11);
      } else {
        device::tma::load(to + skipped, *map_, corner_of(skipped), barrier);
      }
    }
  }

  const CUtensorMap* map_;
  int boxes_;
  bool shared_;
  int first_box_;
};

}  // namespace merganser::experts::hopper
