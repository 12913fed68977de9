#pragma once

#include "device/async_copy.cuh"
#include "experts/hopper/windows.cuh"

// What TMA cannot load: rows that are named by indices, and block scales. Two warps copy them, each
// for half the lines of every box, so that a lane holds one index for a box.
namespace merganser::experts::hopper {

inline constexpr int kGatherWarps = kGroupRows / kWarpSize;

enum class Gathered : std::uint8_t { neither, a, b };

struct Gather {
  static constexpr int kNoRow = -1;

  Gathered operand;
  View<1> indices;
  int source_rows;
  const char* data;
  unsigned row_step;  // in bytes
  int row_bytes;

  // The load stays in flight until `checked` is called.
  [[nodiscard]] __device__ std::int64_t request(int place, bool inside) const {
    return !inside ? kNoRow : indices ? load_index(indices, place) : place;
  }
  [[nodiscard]] __device__ int checked(std::int64_t index) const {
    return index >= 0 && index < source_rows ? static_cast<int>(index) : kNoRow;
  }

  // Fills the warp's lines of kBoxes boxes that lie side by side in the source, each line from the
  // row that its lane names. Eight lanes copy a line.
  template <int kBoxes>
  __device__ __forceinline__ void copy(Line* to, int warp, int row, int first_byte) const {
    constexpr int kPiece = 16;
    const int lane = device::lane_index();
    const int byte = first_byte + lane % 8 * kPiece;
    const char* const column = data + byte;
    const std::uint32_t start =
        device::shared_address(to + warp * kWarpSize + lane / 8) + (lane % 8 ^ lane / 8) * kPiece;
#pragma unroll
    for (int line = 0; line < kWarpSize; line += 4) {
      const int source = __shfl_sync(device::kAllLanes, row, line + lane / 8);
      const char* const from = column + std::uint64_t{row_step} * max(source, 0);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        copy_or_clear((start ^ line % 8 * kPiece) + (box * kGroupRows + line) * kStepBytes,
                      from + box * kStepBytes,
                      source != kNoRow && byte + box * kStepBytes < row_bytes);
      }
    }
  }

 private:
  // Half the instructions of a copy with a count of bytes.
  __device__ static void copy_or_clear(std::uint32_t shared, const char* global, bool copies) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.b32 skip, %2, 0; "
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skip; }" ::"r"(shared),
        "l"(__cvta_generic_to_global(global)), "r"(int{copies})
        : "memory");
  }
};

struct BlockScales {
  matmul::Matrix a;
  matmul::Matrix b;
  int second_block;  // how far a tile's second block of columns is from its first
  int n;

  // By each of the gathering lanes, with its source row in each box.
  template <typename Extra, int kBoxes>
  __device__ void copy(Extra& to, int line, const int (&rows)[kBoxes], const Task& task,
                       int step) const {
    const auto copy_one = [](float& scale, const float* from, bool exists) {
      device::async_copy::start<sizeof(float)>(device::shared_address(&scale), from,
                                               exists ? sizeof(float) : 0);
    };
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      copy_one(to.a[box * kGroupRows + line], a.at<float>(0, 0, max(rows[box], 0), step),
               rows[box] != Gather::kNoRow);
    if (line >= 2) return;
    const int block = min(task.column + line * second_block, n - 1) / matmul::kScaleBlock;
    copy_one(to.b[line], b.at<float>(0, task.group, block, step), true);
  }
};

}  // namespace merganser::experts::hopper
