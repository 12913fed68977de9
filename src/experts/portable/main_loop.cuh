#pragma once

#include "experts/portable/selected_loader.cuh"
#include "gemm/portable/ampere_loops.cuh"

namespace merganser::experts::portable {

namespace dense = matmul::portable;

// Adds a stage of float8 to a tile. The dense product applies the scales of b, and this those of a,
// which it finds through the Selection.
template <typename Shape>
class ScaledProduct {
 public:
  __device__ ScaledProduct(const GroupedPlan& plan, dense::WarpTile<Shape>& tile)
      : plan_(plan), tile_(tile) {
    if (!plan.a_block_scale) return;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kPatches; ++i) {
      const int row = tile.place(i / 2, 0).row + device::tile_row(i % 2);
      if (row >= tile.work.a.end) {
        rows_[i] = -1;
      } else {
        rows_[i] = plan.selection.indices ? source_of(plan.selection, row) : row;
      }
    }
  }

  __device__ void add(const dense::Stage<Shape>& stage, int step) {
    const matmul::Matrix& scales = plan_.a_block_scale;
    float factors[2 * Shape::kPatches];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kPatches; ++i)
      factors[i] = scales && rows_[i] >= 0 ? __ldg(scales.at<float>(0, 0, rows_[i], step)) : 1;

    using enum matmul::Major;
    dense::WarpTile<Shape> part(tile_.work, tile_.pairs_halves, device::warp_index());
    dense::WarpProduct<Shape>(plan_.dense, part)
        .add(dense::Format<dense::Float8, depth, depth>{}, stage, step);
#pragma unroll
    for (int j = 0; j < 2 * Shape::kPatches; ++j) {
      const int patch = j / 2;
      matmul::Strip::for_each([&](matmul::Strip::Index i) {
        tile_.sums[j % 2][patch][i] += part.sums[j % 2][patch][i] * factors[2 * patch + i.half];
      });
    }
  }

 private:
  const GroupedPlan& plan_;
  dense::WarpTile<Shape>& tile_;
  int rows_[2 * Shape::kPatches]{};
};

// The dense general_loop, with one operand that may go through the Selection.
template <typename Shape, int kStages>
__device__ __forceinline__ void selecting_loop(const GroupedPlan& plan,
                                               dense::Stage<Shape> (&stages)[kStages],
                                               dense::WarpTile<Shape>& tile) {
  using Stage = dense::Stage<Shape>;
  using Operand = typename Stage::A;
  static_assert(std::is_same_v<Operand, typename Stage::B>, "one loader serves either side");
  const DType dtype = plan.dense.product.a.dtype;
  const Selection& selection = plan.selection;
  const auto window_a = dense::ampere::window_of_a(plan.dense, tile.work);
  const auto window_b = dense::ampere::window_of_b(plan.dense, tile.work);
  dense::Loader<Operand, Shape::kThreads> a(window_a, Stage::depth(dtype));
  dense::Loader<Operand, Shape::kThreads> b(window_b, Stage::depth(dtype));
  SelectedLoader<Operand, Shape::kThreads> selected(selection.of_b ? window_b : window_a, selection,
                                                    Stage::depth(dtype));
  dense::WarpProduct<Shape> product(plan.dense, tile);
  ScaledProduct<Shape> scaled_product(plan, tile);
  const int steps = Stage::steps(dtype, tile.work);
  const bool has_sums = tile.patches() > 0;

  int oldest = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    device::async_copy::wait<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      Stage& stage = stages[oldest];
      if (!selection.indices || selection.of_b) a.load(ahead, stage.a);
      if (!selection.indices || !selection.of_b) b.load(ahead, stage.b);
      if (selection.indices) selected.load(ahead, selection.of_b ? stage.b : stage.a);
    }
    device::async_copy::commit();
    oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    if (step < 0 || !has_sums) continue;
    if (dtype == DType::float8_e4m3fn) {
      scaled_product.add(stages[oldest], step);
    } else {
      dense::with_16_bit_format(plan.dense,
                                [&](auto format) { product.add(format, stages[oldest], step); });
    }
  }
}

}  // namespace merganser::experts::portable
