#pragma once

#include "gemm/epilogue/strip.cuh"
#include "gemm/portable/plan.h"

namespace merganser::matmul::portable {

// A warp's sums: where they lie, and their way to the epilogue.
template <typename Shape>
struct WarpTile {
  const Work& work;
  int row;        // in the block's tile
  int column[2];  // likewise, for each strip of a Patch
  bool pairs_halves;
  Strip sums[2][Shape::kPatches]{};

  __device__ WarpTile(const Work& work, bool pairs_halves, int warp)
      : work(work),
        row(warp / Shape::kWarpsAcross * Shape::kPatches * Strip::kRows),
        pairs_halves(pairs_halves) {
    column[0] = warp % Shape::kWarpsAcross * Strip::kColumns * (pairs_halves ? 1 : 2);
    column[1] = column[0] + (pairs_halves ? Shape::kColumns / 2 : Strip::kColumns);
  }

  [[nodiscard]] __device__ Place place(int patch, int strip) const {
    const int top = work.a.first[0] + row + patch * Strip::kRows;
    const Place rows{
        {work.batch[0], work.batch[1]}, top, 0, min(work.a.end - top, Strip::kRows), 0};
    return rows.at_column(work.b.template at<Shape::kColumns>(column[strip]),
                          strip == 0 && pairs_halves ? work.b.end / 2 : work.b.end);
  }

  // How many of its patches reach into the matrix.
  [[nodiscard]] __device__ int patches() const {
    const Place first = place(0, 0);
    if (first.rows <= 0 || first.columns <= 0) return 0;
    return min(ceil_div(work.a.end - first.row, Strip::kRows), Shape::kPatches);
  }

  template <typename Epilogue>
  __device__ void prefetch(const Epilogue& epilogue) const {
#pragma unroll 1
    for (int i = 0; i < 2 * patches(); ++i) {
      const Place at = i % 2 == 0 ? place(i / 2, 0) : place(i / 2, 1);
      if (at.columns > 0) prefetch_for(epilogue, at);
    }
  }

  // The loop holds the epilogue's code once. The patches move up in turn, which leaves it a
  // patch's registers more than `pick` would.
  template <typename Epilogue, typename Io>
  __device__ void finish(const Epilogue& epilogue, Io io) {
#pragma unroll 1
    for (int i = 0; i < patches(); ++i) {
      Patch patch{{sums[0][0], sums[1][0]}, {place(i, 0), place(i, 1)}};
#pragma unroll
      for (int next = 1; next < Shape::kPatches; ++next) {
        sums[0][next - 1] = sums[0][next];
        sums[1][next - 1] = sums[1][next];
      }
      epilogue(patch, io);
    }
    io.finish();
  }
};

}  // namespace merganser::matmul::portable
