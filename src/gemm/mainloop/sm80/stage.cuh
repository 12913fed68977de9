#pragma once

#include "device/smem_tile.cuh"
#include "gemm/mainloop/sm80/config.h"

// How a K tile's operands lie in shared memory. Lines of 128 bytes are in TMA's 128-byte swizzle.
namespace merganser::matmul::sm80 {

inline constexpr int kLineBytes = 128;
inline constexpr int kVectorBytes = 16;

enum class Side : std::uint8_t { a, b };

// With Major::k, row follows row. With Major::mn, which is for 16-bit elements, each 64 rows make a
// panel that has a line for each k.
template <int kRows_, int kTileKBytes>
struct alignas(1024) OperandTile {
  static constexpr int kRows = kRows_;
  static constexpr int kPanelRows = kLineBytes / 2;
  static constexpr int kPanelBytes = kPanelRows * kTileKBytes;

  char bytes[kRows * kTileKBytes];

  struct Element {
    int row;
    int k;
  };

  // What belongs at an offset, before the swizzle.
  __device__ static Element element_at(Major major, unsigned offset, int element_bytes) {
    if (major == Major::k) {
      return {static_cast<int>(offset / kTileKBytes),
              static_cast<int>(offset % kTileKBytes / (element_bytes == 1 ? 1 : 2))};
    }
    return {static_cast<int>(offset / kPanelBytes * kPanelRows + offset % kLineBytes / 2),
            static_cast<int>(offset % kPanelBytes / kLineBytes)};
  }

  // Permutes the vectors of a line, or of a shorter row, so that ldmatrix meets no bank conflict.
  __device__ static unsigned swizzled(Major major, unsigned offset) {
    const unsigned vectors = (major == Major::k ? kTileKBytes : kLineBytes) / kVectorBytes;
    return offset ^ (offset / kLineBytes & (vectors - 1)) * kVectorBytes;
  }

  // Where this lane points ldmatrix for the first 16 rows from `row`, at k = 0.
  __device__ static unsigned lane_offset(Side side, Major major, unsigned row) {
    const unsigned lane = device::lane_index();
    const bool crossed = is_crossed(side, major);
    const unsigned line = lane % 8 + (crossed ? lane / 16 : lane / 8 % 2) * 8;
    const unsigned vector = crossed ? lane / 8 % 2 : lane / 16;
    const unsigned start = major == Major::k ? (row + line) * kTileKBytes
                                             : row / kPanelRows * kPanelBytes +
                                                   row % kPanelRows * 2 + line * kLineBytes;
    return swizzled(major, start + vector * kVectorBytes);
  }

  // The 16 rows x 32 bytes that lie so many of each further than a lane_offset. Its row must be a
  // multiple of the count of rows that are loaded from it.
  template <typename T, Side kSide, Major kMajor>
  __device__ static device::OperandFragment<T> load(std::uint32_t address, int down, int k_slice) {
    const auto fragment =
        kMajor == Major::k
            ? device::ldmatrix<T>((address ^ k_slice * 32) + down * 16 * kTileKBytes)
            : device::ldmatrix_transposed<T>((address ^ down * 32) + k_slice * 16 * kLineBytes);
    if (!is_crossed(kSide, kMajor)) return fragment;
    return {{fragment.x[0], fragment.x[2], fragment.x[1], fragment.x[3]}};
  }

 private:
  // mma takes each operand in neighbouring registers. In these cases the middle quarters of a tile
  // must load in the other order for that, or every product would cost moves.
  __device__ static constexpr bool is_crossed(Side side, Major major) {
    return (side == Side::b) == (major == Major::k);
  }
};

template <typename Shape>
struct Stage {
  using A = OperandTile<Shape::kRows, Shape::kTileKBytes>;
  using B = OperandTile<Shape::kColumns, Shape::kTileKBytes>;

  A a;
  B b;

  // In elements.
  __device__ static int tile_k(DType dtype) {
    return dtype == DType::float8_e4m3fn ? Shape::kTileKBytes : Shape::kTileKBytes / 2;
  }
  __device__ static int k_tiles(DType dtype, const WorkTile& work) {
    return ceil_div(work.k, tile_k(dtype));
  }
};

}  // namespace merganser::matmul::sm80
