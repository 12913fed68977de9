#pragma once

#include "gemm/portable/float8_mma.cuh"
#include "gemm/portable/stage.cuh"
#include "gemm/portable/warp_tile.cuh"

// A warp's share of the product of one stage, on mma.sync.
namespace merganser::matmul::portable {

// What the instructions depend on.
template <typename T, Major kA_, Major kB_>
struct Format {
  using Element = T;
  static constexpr Major kA = kA_;
  static constexpr Major kB = kB_;
};

// Calls visit(Format{}) with the plan's. The choice is made in the kernel, so that all formats
// share one copy of the epilogue.
template <typename Visit>
__device__ __forceinline__ void with_16_bit_format(const Plan& plan, Visit&& visit) {
  using enum Major;
  const auto with_majors = [&]<typename T>(std::type_identity<T>) {
    if (plan.a.major == depth) {
      return plan.b.major == depth ? visit(Format<T, depth, depth>{})
                                   : visit(Format<T, depth, rows>{});
    }
    return plan.b.major == depth ? visit(Format<T, rows, depth>{}) : visit(Format<T, rows, rows>{});
  };
  if (plan.product.a.dtype == DType::bfloat16)
    return with_majors(std::type_identity<device::bf16>{});
  with_majors(std::type_identity<device::fp16>{});
}

template <typename Visit>
__device__ __forceinline__ void with_format(const Plan& plan, Visit&& visit) {
  if (plan.product.a.dtype != DType::float8_e4m3fn) return with_16_bit_format(plan, visit);
  visit(Format<Float8, Major::depth, Major::depth>{});
}

template <typename Shape>
class WarpProduct {
  using A = typename Stage<Shape>::A;
  using B = typename Stage<Shape>::B;
  static constexpr int kPatches = Shape::kPatches;

 public:
  // A slice is the depth of one instruction: 32 bytes.
  static constexpr int kSlices = Shape::kDepthBytes / 32;

  template <typename T>
  struct Slice {
    device::PackedTile<T> a[kPatches];
    device::PackedTile<T> b[4];
  };

  __device__ WarpProduct(const Plan& plan, WarpTile<Shape>& tile)
      : product_(plan.product),
        tile_(tile),
        a_(A::lane_offset(Side::a, plan.a.major, tile.row)),
        b_{B::lane_offset(Side::b, plan.b.major, tile.column[0]),
           B::lane_offset(Side::b, plan.b.major, tile.column[1])} {}

  // Adds the stage that holds the tile's step of this number.
  template <typename F>
  __device__ void add(F format, const Stage<Shape>& stage, int step) {
    if constexpr (std::is_same_v<typename F::Element, Float8>) {
      add_float8(format, stage, step);
    } else {
      auto slice = load(format, stage, 0);
#pragma unroll
      for (int deep = 1; deep < kSlices; ++deep) {
        const auto next = load(format, stage, deep);
        add(slice);
        slice = next;
      }
      add(slice);
    }
  }

  // The two halves of that, for a loop that loads ahead from one stage to the next.
  template <typename F>
  __device__ auto load(F format, const Stage<Shape>& stage, int deep) const {
    Slice<typename F::Element> slice;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) slice.a[i] = load_a(format, stage, i, deep);
#pragma unroll
    for (int j = 0; j < 4; ++j) slice.b[j] = load_b(format, stage, j, deep);
    return slice;
  }

  template <typename T>
  __device__ void add(const Slice<T>& slice) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < kPatches; ++i) device::mma(sum(i, j), slice.a[i], slice.b[j]);
    }
  }

 private:
  __device__ Tile& sum(int i, int j) { return tile_.sums[j / 2][i].tiles[j % 2]; }

  template <typename F>
  __device__ auto load_a(F /*format*/, const Stage<Shape>& stage, int i, int deep) const {
    return A::template load<typename F::Element, Side::a, F::kA>(
        device::shared_address(&stage.a) + a_, i, deep);
  }
  template <typename F>
  __device__ auto load_b(F /*format*/, const Stage<Shape>& stage, int j, int deep) const {
    return B::template load<typename F::Element, Side::b, F::kB>(
        device::shared_address(&stage.b) + b_[j / 2], j % 2, deep);
  }

  // A stage is one block of scales deep. Its sums are formed apart, 16 columns at a time, and then
  // scaled and added in float32, which also bounds what the tensor cores' short accumulators lose.
  template <typename F>
  __device__ void add_float8(F format, const Stage<Shape>& stage, int step) {
    static_assert(Shape::kDepthBytes == kScaleBlock);
    const Scales scales = load_scales(step);
    Float8Tile a[kSlices][kPatches];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Tile partial[kPatches]{};
#pragma unroll
      for (int deep = 0; deep < kSlices; ++deep) {
        const Float8Tile b = Float8Tile::from(load_b(format, stage, j, deep));
#pragma unroll
        for (int i = 0; i < kPatches; ++i) {
          if (j == 0) a[deep][i] = Float8Tile::from(load_a(format, stage, i, deep));
          mma(partial[i], a[deep][i], b);
        }
      }
#pragma unroll
      for (int i = 0; i < kPatches; ++i) {
        sum(i, j) = Tile::from([&](int half, int slot) {
          const float scale = scales.a[i][half] * (scales.b[j / 2] * Float8Tile::kSumFactor);
          return fmaf(partial[i](half, slot), scale, sum(i, j)(half, slot));
        });
      }
    }
  }

  struct Scales {
    float a[kPatches][2];
    float b[2];
  };

  __device__ Scales load_scales(int step) const {
    const Work& work = tile_.work;
    const auto entry = [&](const Matrix& scales, std::uint32_t row) {
      device::pin(row);  // or each address would hold two registers throughout the main loop
      return scales ? __ldg(scales.at<float>(work.batch[0], work.batch[1], row, step)) : 1.0F;
    };
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i) {
      const int row = tile_.place(i / 2, 0).row + device::tile_row(i % 2);
      scales.a[i / 2][i % 2] = entry(product_.a_block_scale, min(row, work.a.end - 1));
    }
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const int column = min(tile_.place(0, strip).column, work.b.end - 1);
      scales.b[strip] = entry(product_.b_block_scale, column / kScaleBlock);
    }
    return scales;
  }

  const Product& product_;
  WarpTile<Shape>& tile_;
  unsigned a_;
  unsigned b_[2];
};

}  // namespace merganser::matmul::portable
