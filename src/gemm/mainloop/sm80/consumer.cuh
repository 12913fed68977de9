#pragma once

#include "device/sm80/mma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm80/config.h"
#include "gemm/mainloop/sm80/stage.cuh"

// A warp's accumulator, and its share of each stage's product, on mma.sync.
namespace merganser::matmul::sm80 {

// Fragments of float8_e4m3fn, of 16 rows x 32 bytes, on cards with and without an MMA for them.
struct Float8 {};

#if __CUDA_ARCH__ >= 890

struct Float8Fragment {
  // What the accumulator must be multiplied by.
  static constexpr float kAccFactor = 1;

  device::OperandFragment<Float8> bytes;

  __device__ static Float8Fragment from(const device::OperandFragment<Float8>& bytes) {
    return {bytes};
  }
};

__device__ inline void mma(device::AccFragment& acc, const Float8Fragment& a,
                           const Float8Fragment& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float* d = &acc.x[4 * n];
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.bytes.x[0]), "r"(a.bytes.x[1]), "r"(a.bytes.x[2]), "r"(a.bytes.x[3]),
          "r"(b.bytes.x[n]), "r"(b.bytes.x[n + 2]));
  }
}

#else

// The even and the odd k in float16. Moving a value's bits there divides it by exactly 256.
struct Float8Fragment {
  static constexpr float kAccFactor = 256 * 256;

  device::OperandFragment<device::fp16> even;
  device::OperandFragment<device::fp16> odd;

  __device__ static Float8Fragment from(const device::OperandFragment<Float8>& bytes) {
    Float8Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t word = bytes.x[i];
      const std::uint32_t magnitudes = word & 0x7f7f7f7f;
      // Only a NaN carries into the eighth bit, which then completes float16's exponent.
      const std::uint32_t wide = magnitudes | ((magnitudes + 0x01010101) & 0x80808080);
      fragment.even.x[i] = (wide << 7 & 0x7f807f80) | (word << 8 & 0x80008000);
      fragment.odd.x[i] = (wide >> 1 & 0x7f807f80) | (word & 0x80008000);
    }
    return fragment;
  }
};

__device__ inline void mma(device::AccFragment& acc, const Float8Fragment& a,
                           const Float8Fragment& b) {
  device::mma(acc, a.even, b.even);
  device::mma(acc, a.odd, b.odd);
}

#endif

// A warp's accumulator: where it lies, and its way to the epilogue.
template <typename Shape>
struct WarpTile {
  const WorkTile& work;
  int row;        // in the block's tile
  int column[2];  // likewise, for each strip of a Patch
  bool pairs_halves;
  Strip acc[2][Shape::kPatches]{};

  __device__ WarpTile(const WorkTile& work, bool pairs_halves, int warp)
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
      Patch patch{{acc[0][0], acc[1][0]}, {place(i, 0), place(i, 1)}};
#pragma unroll
      for (int next = 1; next < Shape::kPatches; ++next) {
        acc[0][next - 1] = acc[0][next];
        acc[1][next - 1] = acc[1][next];
      }
      epilogue(patch, io);
    }
    io.finish();
  }
};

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
    if (plan.a.major == k) {
      return plan.b.major == k ? visit(Format<T, k, k>{}) : visit(Format<T, k, mn>{});
    }
    return plan.b.major == k ? visit(Format<T, mn, k>{}) : visit(Format<T, mn, mn>{});
  };
  if (plan.product.a.dtype == DType::bfloat16)
    return with_majors(std::type_identity<device::bf16>{});
  with_majors(std::type_identity<device::fp16>{});
}

template <typename Visit>
__device__ __forceinline__ void with_format(const Plan& plan, Visit&& visit) {
  if (plan.product.a.dtype != DType::float8_e4m3fn) return with_16_bit_format(plan, visit);
  visit(Format<Float8, Major::k, Major::k>{});
}

template <typename Shape>
class WarpMma {
  using A = typename Stage<Shape>::A;
  using B = typename Stage<Shape>::B;
  static constexpr int kPatches = Shape::kPatches;

 public:
  // A slice is the K of one instruction: 32 bytes.
  static constexpr int kSlices = Shape::kTileKBytes / 32;

  template <typename T>
  struct Slice {
    device::OperandFragment<T> a[kPatches];
    device::OperandFragment<T> b[4];
  };

  __device__ WarpMma(const Plan& plan, WarpTile<Shape>& tile)
      : product_(plan.product),
        tile_(tile),
        a_(A::lane_offset(Side::a, plan.a.major, tile.row)),
        b_{B::lane_offset(Side::b, plan.b.major, tile.column[0]),
           B::lane_offset(Side::b, plan.b.major, tile.column[1])} {}

  // Adds the stage that holds this K tile.
  template <typename F>
  __device__ void add(F format, const Stage<Shape>& stage, int k_tile) {
    if constexpr (std::is_same_v<typename F::Element, Float8>) {
      add_float8(format, stage, k_tile);
    } else {
      auto slice = load(format, stage, 0);
#pragma unroll
      for (int k_slice = 1; k_slice < kSlices; ++k_slice) {
        const auto next = load(format, stage, k_slice);
        add(slice);
        slice = next;
      }
      add(slice);
    }
  }

  // The two halves of that, for a loop that loads ahead from one stage to the next.
  template <typename F>
  __device__ auto load(F format, const Stage<Shape>& stage, int k_slice) const {
    Slice<typename F::Element> slice;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) slice.a[i] = load_a(format, stage, i, k_slice);
#pragma unroll
    for (int j = 0; j < 4; ++j) slice.b[j] = load_b(format, stage, j, k_slice);
    return slice;
  }

  template <typename T>
  __device__ void add(const Slice<T>& slice) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < kPatches; ++i) device::mma(acc(i, j), slice.a[i], slice.b[j]);
    }
  }

 private:
  __device__ AccFragment& acc(int i, int j) { return tile_.acc[j / 2][i].fragments[j % 2]; }

  template <typename F>
  __device__ auto load_a(F /*format*/, const Stage<Shape>& stage, int i, int k_slice) const {
    return A::template load<typename F::Element, Side::a, F::kA>(
        device::shared_address(&stage.a) + a_, i, k_slice);
  }
  template <typename F>
  __device__ auto load_b(F /*format*/, const Stage<Shape>& stage, int j, int k_slice) const {
    return B::template load<typename F::Element, Side::b, F::kB>(
        device::shared_address(&stage.b) + b_[j / 2], j % 2, k_slice);
  }

  // A stage is one block of scales along K. Its product is accumulated apart, 16 columns at a time,
  // and then scaled and added in float32, which also bounds what the tensor cores' short
  // accumulators lose.
  template <typename F>
  __device__ void add_float8(F format, const Stage<Shape>& stage, int k_tile) {
    static_assert(Shape::kTileKBytes == kScaleBlock);
    const Scales scales = load_scales(k_tile);
    Float8Fragment a[kSlices][kPatches];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      AccFragment partial[kPatches]{};
#pragma unroll
      for (int k_slice = 0; k_slice < kSlices; ++k_slice) {
        const Float8Fragment b = Float8Fragment::from(load_b(format, stage, j, k_slice));
#pragma unroll
        for (int i = 0; i < kPatches; ++i) {
          if (j == 0) a[k_slice][i] = Float8Fragment::from(load_a(format, stage, i, k_slice));
          mma(partial[i], a[k_slice][i], b);
        }
      }
#pragma unroll
      for (int i = 0; i < kPatches; ++i) {
        acc(i, j) = AccFragment::from([&](int half, int slot) {
          const float scale = scales.a[i][half] * (scales.b[j / 2] * Float8Fragment::kAccFactor);
          return fmaf(partial[i](half, slot), scale, acc(i, j)(half, slot));
        });
      }
    }
  }

  struct Scales {
    float a[kPatches][2];
    float b[2];
  };

  __device__ Scales load_scales(int k_tile) const {
    const WorkTile& work = tile_.work;
    const auto entry = [&](const Matrix& scales, std::uint32_t row) {
      device::pin(row);  // or each address would hold two registers throughout the main loop
      return scales ? __ldg(scales.at<float>(work.batch[0], work.batch[1], row, k_tile)) : 1.0F;
    };
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i) {
      const int row = tile_.place(i / 2, 0).row + device::fragment_row(i % 2);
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

}  // namespace merganser::matmul::sm80
