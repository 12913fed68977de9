#pragma once

#include "device/tile.cuh"
#include "gemm/product.h"

// The pieces in which every main loop hands its sums to an epilogue. An epilogue is a struct,
// passed to the kernel by value, that each warp calls for each of its Patches:
//
//   template <typename Io> __device__ void operator()(Patch& patch, Io& io) const;  // see
//   strip_io.cuh
//
// It may also ask for what it will read, while the sums are made. `area` is up to 256 columns wide:
//
//   __device__ void prefetch(const Place& area) const;
namespace merganser::matmul {

using device::kTile;
using device::Tile;

// 16 x 32 values spread over a warp.
struct Strip {
  static constexpr int kRows = kTile;
  static constexpr int kColumns = 2 * kTile;

  Tile tiles[2];

  // A lane's element: one of its two rows, and one of its eight columns.
  struct Index {
    int half;
    int slot;

    [[nodiscard]] __device__ int row() const { return device::tile_row(half); }
    [[nodiscard]] __device__ int column() const {
      return slot / 4 * kTile + device::tile_column(slot % 4);
    }
  };

  __device__ float& operator[](Index i) { return tiles[i.slot / 4](i.half, i.slot % 4); }
  __device__ float operator[](Index i) const { return tiles[i.slot / 4](i.half, i.slot % 4); }

  // Calls visit(index) for each of the lane's elements.
  template <typename Visit>
  __device__ static void for_each(Visit&& visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(Index{i % 2, i / 2});
  }

  // The strip whose elements are element(index).
  template <typename Element>
  __device__ static Strip from(Element&& element) {
    Strip strip;
    for_each([&](Index i) { strip[i] = element(i); });
    return strip;
  }
};

// Where a strip lies in a matrix. Outside the matrix, its values may be anything, NaN included.
struct Place {
  int batch[2];
  int row;
  int column;
  int rows;     // how many are inside, from 1 to 16
  int columns;  // likewise, up to 32; none if it is 0 or less

  [[nodiscard]] __device__ bool has(Strip::Index i) const {
    return i.row() < rows && i.column() < columns;
  }

  // The offset of one of its elements.
  [[nodiscard]] __device__ std::int64_t offset_in(const Matrix& matrix, int i, int j) const {
    return matrix.offset(batch[0], batch[1], row + i, column + j);
  }
  [[nodiscard]] __device__ char* address_in(const Matrix& matrix, int i, int j) const {
    return static_cast<char*>(matrix.data) +
           offset_in(matrix, i, j) * (matrix.dtype == DType::float32 ? 4 : 2);
  }

  // The same rows, from column `first` of a matrix whose columns stop at `end`.
  [[nodiscard]] __device__ Place at_column(int first, int end) const {
    return {{batch[0], batch[1]}, row, first, rows, min(end - first, Strip::kColumns)};
  }
};

// Two strips of the same rows, the first of which is not empty. They are neighbours, starting at a
// multiple of 32 columns, or with Product::pairs_halves they lie n / 2 columns apart.
struct Patch {
  Strip strips[2];
  Place places[2];
};

// A lane's two entries of a vector with one for each row.
struct RowValues {
  float values[2];

  __device__ RowValues(const Matrix& vector, const Place& at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = at.row + min(device::tile_row(half), at.rows - 1);
      values[half] = device::load_float(vector, at.batch[0], at.batch[1], row);
    }
  }
  __device__ float operator[](Strip::Index i) const { return values[i.half]; }
};

// A strip's entries of a vector with one for each column. Each lane loads one.
struct ColumnValues {
  std::uint32_t bits = 0;
  DType dtype;

  __device__ ColumnValues(const Matrix& vector, const Place& at) : dtype(vector.dtype) {
    const int lane = device::lane_index();
    if (lane < at.columns)
      bits = device::load_bits(vector, at.batch[0], at.batch[1], 0, at.column + lane);
  }

  // By the whole warp.
  [[nodiscard]] __device__ Strip spread() const {
    const float mine = device::bits_to_float(bits, dtype);
    Strip strip;
#pragma unroll
    for (int slot = 0; slot < 8; ++slot) {
      strip[{0, slot}] = strip[{1, slot}] =
          __shfl_sync(device::kAllLanes, mine, Strip::Index{0, slot}.column());
    }
    return strip;
  }
};

template <typename Epilogue>
__device__ void prefetch_for(const Epilogue& epilogue, const Place& place) {
  if constexpr (requires { epilogue.prefetch(place); }) epilogue.prefetch(place);
}

// strips[index] for a uniform index. With it, a kernel loops over its patches and holds the
// epilogue's code once, which keeps that in the instruction cache and the build short.
template <int kStrips>
__device__ Strip pick(const Strip (&strips)[kStrips], int index) {
  static_assert(kStrips <= 8);
  Strip picked;
  // The pins keep these branches from becoming selections, which would touch every register.
#define MERGANSER_PICK(i)           \
  case i:                           \
    if constexpr ((i) < kStrips) {  \
      picked = strips[i];           \
      device::pin(picked.tiles[0]); \
      device::pin(picked.tiles[1]); \
      break;                        \
    }                               \
    [[fallthrough]]
  switch (index) {
    MERGANSER_PICK(7);
    MERGANSER_PICK(6);
    MERGANSER_PICK(5);
    MERGANSER_PICK(4);
    MERGANSER_PICK(3);
    MERGANSER_PICK(2);
    MERGANSER_PICK(1);
    default: picked = strips[0];
  }
#undef MERGANSER_PICK
  return picked;
}

}  // namespace merganser::matmul
