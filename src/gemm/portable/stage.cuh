#pragma once

#include "device/shared_tile.cuh"
#include "gemm/portable/plan.h"

// How one step's operands lie in shared memory. Lines of 128 bytes are in TMA's 128-byte swizzle.
namespace merganser::matmul::portable {

inline constexpr int kLineBytes = 128;
inline constexpr int kPieceBytes = 16;

enum class Side : std::uint8_t { a, b };

// With Major::depth, row follows row. With Major::rows, which is for 16-bit elements, each 64 rows
// make a panel that has a line for each depth.
template <int kRows_, int kDepthBytes>
struct alignas(1024) OperandTile {
  static constexpr int kRows = kRows_;
  static constexpr int kPanelRows = kLineBytes / 2;
  static constexpr int kPanelBytes = kPanelRows * kDepthBytes;

  char bytes[kRows * kDepthBytes];

  struct Element {
    int row;
    int depth;
  };

  // What belongs at an offset, before the swizzle.
  __device__ static Element element_at(Major major, unsigned offset, int element_bytes) {
    if (major == Major::depth) {
      return {static_cast<int>(offset / kDepthBytes),
              static_cast<int>(offset % kDepthBytes / (element_bytes == 1 ? 1 : 2))};
    }
    return {static_cast<int>(offset / kPanelBytes * kPanelRows + offset % kLineBytes / 2),
            static_cast<int>(offset % kPanelBytes / kLineBytes)};
  }

  // Permutes the pieces of a line, or of a shorter row, so that ldmatrix meets no bank conflict.
  __device__ static unsigned swizzled(Major major, unsigned offset) {
    const unsigned pieces = (major == Major::depth ? kDepthBytes : kLineBytes) / kPieceBytes;
    return offset ^ (offset / kLineBytes & (pieces - 1)) * kPieceBytes;
  }

  // Where this lane points ldmatrix for the first 16 rows from `row`, at depth 0.
  __device__ static unsigned lane_offset(Side side, Major major, unsigned row) {
    const unsigned lane = device::lane_index();
    const bool crossed = is_crossed(side, major);
    const unsigned line = lane % 8 + (crossed ? lane / 16 : lane / 8 % 2) * 8;
    const unsigned piece = crossed ? lane / 8 % 2 : lane / 16;
    const unsigned start = major == Major::depth ? (row + line) * kDepthBytes
                                                 : row / kPanelRows * kPanelBytes +
                                                       row % kPanelRows * 2 + line * kLineBytes;
    return swizzled(major, start + piece * kPieceBytes);
  }

  // The 16 rows x 32 bytes that lie so many of each further than a lane_offset. Its row must be a
  // multiple of the count of rows that are loaded from it.
  template <typename T, Side kSide, Major kMajor>
  __device__ static device::PackedTile<T> load(std::uint32_t address, int down, int deep) {
    const auto tile =
        kMajor == Major::depth
            ? device::load_tile<T>((address ^ deep * 32) + down * 16 * kDepthBytes)
            : device::load_tile_transposed<T>((address ^ down * 32) + deep * 16 * kLineBytes);
    if (!is_crossed(kSide, kMajor)) return tile;
    return {{tile.x[0], tile.x[2], tile.x[1], tile.x[3]}};
  }

 private:
  // mma takes each operand in neighbouring registers. In these cases the middle quarters of a tile
  // must load in the other order for that, or every product would cost moves.
  __device__ static constexpr bool is_crossed(Side side, Major major) {
    return (side == Side::b) == (major == Major::depth);
  }
};

template <typename Shape>
struct Stage {
  using A = OperandTile<Shape::kRows, Shape::kDepthBytes>;
  using B = OperandTile<Shape::kColumns, Shape::kDepthBytes>;

  A a;
  B b;

  // In elements.
  __device__ static int depth(DType dtype) {
    return dtype == DType::float8_e4m3fn ? Shape::kDepthBytes : Shape::kDepthBytes / 2;
  }
  __device__ static int steps(DType dtype, const Work& work) {
    return ceil_div(work.depth, depth(dtype));
  }
};

}  // namespace merganser::matmul::portable
