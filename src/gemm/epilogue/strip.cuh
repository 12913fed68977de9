#pragma once

#include "device/fragment.cuh"
#include "gemm/common/product.h"

// The form in which every main loop hands its accumulator to an epilogue. An epilogue is a struct,
// passed to the kernel by value, that each warp calls for each of its Patches:
//
//   template <typename Io>  // a StripIo
//   __device__ void operator()(Patch& patch, Io& io) const;
//
// It may ask for what it will read, while the main loop runs. `area` is up to 256 columns wide:
//
//   __device__ void prefetch(const Place& area) const;
//   __device__ bool prefetches() const;  // optional: false spares the kernel finding the area
//
// For the last few percent on Hopper, it takes a warp's whole accumulator at once, which saves
// branches, and loads into registers while the last MMAs run:
//
//   template <int kStrips>
//   __device__ Loaded load_ahead(const WarpAccumulator<kStrips>& empty) const;
//   template <int kStrips, typename Io>
//   __device__ void operator()(WarpAccumulator<kStrips>& acc, Io& io, const Loaded& loaded) const;
namespace merganser::matmul {

using device::AccFragment;
using device::kFragmentSize;

// 16 x 32 values spread over a warp.
struct Strip {
  static constexpr int kRows = kFragmentSize;
  static constexpr int kColumns = 2 * kFragmentSize;

  AccFragment fragments[2];

  // A lane's element: one of its two rows, and one of its eight columns.
  struct Index {
    int half;
    int slot;

    [[nodiscard]] __device__ int row() const { return device::fragment_row(half); }
    [[nodiscard]] __device__ int column() const {
      return slot / 4 * kFragmentSize + device::fragment_column(slot % 4);
    }
  };

  __device__ float& operator[](Index i) { return fragments[i.slot / 4](i.half, i.slot % 4); }
  __device__ float operator[](Index i) const { return fragments[i.slot / 4](i.half, i.slot % 4); }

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

template <int kStrips>
__device__ void pin(Strip (&strips)[kStrips]) {
#pragma unroll
  for (Strip& strip : strips) {
    device::pin(strip.fragments[0]);
    device::pin(strip.fragments[1]);
  }
}

// The compiler would clear them ahead of the branch that this is in.
template <int kStrips>
__device__ void clear(Strip (&strips)[kStrips]) {
#pragma unroll
  for (Strip& strip : strips)
    Strip::for_each([&](Strip::Index i) {
      asm volatile("mov.f32 %0, 0f00000000;" : "=f"(strip[i]));
    });
}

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

// Strips of the same 16 rows. The first half of them lie side by side from places[0], which is not
// empty, and the rest from places[1]. The second half follows the first, or with
// Product::pairs_halves lies n / 2 columns after it.
template <int kCount>
struct WarpAccumulator {
  static constexpr int kStrips = kCount;
  static constexpr int kFirstHalf = (kStrips + 1) / 2;

  Strip strips[kStrips];
  Place places[2];  // each as wide as its half

  // Where a strip lies. Past the last one, it is empty.
  [[nodiscard]] __device__ Place place(int strip) const {
    const bool first = strip < kFirstHalf;
    const int skipped = (first ? strip : strip - kFirstHalf) * Strip::kColumns;
    Place at = places[0];
    at.column = (first ? places[0].column : places[1].column) + skipped;
    at.columns = min((first ? places[0].columns : places[1].columns) - skipped, Strip::kColumns);
    return at;
  }

  // Puts it over an area, with its second half `gap` columns after the first if that is not 0.
  __device__ void cover(const Place& area, int gap = 0) {
    constexpr int kHalfColumns = kFirstHalf * Strip::kColumns;
    places[0] = places[1] = area;
    places[0].columns = min(area.columns, kHalfColumns);
    places[1].column += gap != 0 ? gap : kHalfColumns;
    places[1].columns -= gap != 0 ? 0 : kHalfColumns;
  }
};

// What every main loop can hand over. It starts at a multiple of 64 columns if its halves are not
// paired and the tile is a multiple of 64 wide.
using Patch = WarpAccumulator<2>;

template <typename Epilogue>
concept TakesWarpAccumulator =
    requires(const Epilogue& epilogue, const Patch& patch) { epilogue.load_ahead(patch); };

// A lane's share of a vector's entries under an accumulator: its own column of each strip. They
// stay bits, since converting them would wait for the loads.
template <int kStrips>
struct ColumnEntries {
  std::uint32_t bits[kStrips];

  __device__ void load(const Matrix& vector, const WarpAccumulator<kStrips>& under) {
    const int lane = device::lane_index();
    const auto load_as = [&]<typename Bits>(const Bits* row) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const Place at = under.place(strip);
        bits[strip] = row[(lane < at.columns ? at.column + lane : 0) * vector.stride[kColumnAxis]];
      }
    };
    const auto& [outer, inner] = under.places[0].batch;
    vector.dtype == DType::float32 ? load_as(vector.at<std::uint32_t>(outer, inner))
                                   : load_as(vector.at<std::uint16_t>(outer, inner));
  }
};

// A lane's two entries of a vector with one for each row.
struct RowEntries {
  std::uint32_t bits[2];

  __device__ void load(const Matrix& vector, const Place& at) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      bits[half] = device::load_bits(vector, at.batch[0], at.batch[1],
                                     at.row + min(device::fragment_row(half), at.rows - 1));
  }
};

template <typename Epilogue>
__device__ bool prefetches(const Epilogue& epilogue) {
  if constexpr (requires { epilogue.prefetches(); }) return epilogue.prefetches();
  return requires(Place area) { epilogue.prefetch(area); };
}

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
#define MERGANSER_PICK(i)               \
  case i:                               \
    if constexpr ((i) < kStrips) {      \
      picked = strips[i];               \
      device::pin(picked.fragments[0]); \
      device::pin(picked.fragments[1]); \
      break;                            \
    }                                   \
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
