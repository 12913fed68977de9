#pragma once

#include "device/async_copy.cuh"
#include "device/wgmma_shared.cuh"
#include "gemm/hopper/ring.cuh"

// How a warpgroup turns stages into its 64 rows of sums. A main loop may keep an Extra beside each
// stage, which a warp of its own then loads.
namespace merganser::matmul::hopper {

namespace wgmma = device::wgmma;

template <int kStrips>
__device__ void pin(Strip (&sums)[kStrips]) {
#pragma unroll
  for (Strip& strip : sums) {
    device::pin(strip.tiles[0]);
    device::pin(strip.tiles[1]);
  }
}

// For bfloat16 and float16. The loop is a few dozen instructions, so one kernel holds it for both
// dtypes and all four layouts.
class Loop16Bit {
 public:
  struct Extra {};

  explicit Loop16Bit(const Product& p)
      : half_(p.a.dtype == DType::float16),
        a_transposed_(major_of(p.a, p.m, p.k) == Major::rows),
        b_transposed_(major_of(p.b, p.n, p.k) == Major::rows) {}

  [[nodiscard]] __device__ static constexpr bool has_extras() { return false; }

  template <typename B, typename Shared>
  __device__ void multiply(Strip (&sums)[B::kStrips], Shared& shared, Consumer<B>& ring, int group,
                           int steps) const {
    const auto with = [](bool flag, auto visit) {
      flag ? visit(std::true_type{}) : visit(std::false_type{});
    };
    if (steps == 0) {
#pragma unroll
      for (Strip& strip : sums) strip = {};
      return;
    }
    with(half_, [&](auto half) {
      with(a_transposed_, [&](auto a_transposed) {
        with(b_transposed_, [&](auto b_transposed) {
          using T = std::conditional_t<decltype(half)::value, device::fp16, device::bf16>;
          run<T, decltype(a_transposed)::value, decltype(b_transposed)::value>(sums, shared, ring,
                                                                               group, steps);
        });
      });
    });
  }

 private:
  template <typename T, bool kTransposedA, bool kTransposedB, typename B, typename Shared>
  __device__ static void run(Strip (&sums)[B::kStrips], Shared& shared, Consumer<B>& ring,
                             int group, int steps) {
    const auto tile = [&](int i) -> Tile& { return sums[i / 2].tiles[i % 2]; };
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.take();
      const wgmma::Panel<kTransposedA> a(shared.stages[stage].a[group * kGroupRows]);
      const wgmma::Panel<kTransposedB> b(shared.stages[stage].b);
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < a.kSlices; ++slice)
        wgmma::multiply<T, B::kColumns>(tile, a[slice], b[slice], step > 0 || slice > 0);
      wgmma::commit();
      // This step stays in flight, so the tensor cores always have the next product.
      wgmma::wait<1>();
      if (step > 0) ring.release(shared.signals[previous]);
      previous = stage;
    }
    wgmma::wait<0>();
    pin(sums);
    ring.release(shared.signals[previous]);
  }

  bool half_;
  bool a_transposed_;
  bool b_transposed_;
};

// For float8. The tensor cores keep too few bits of such sums, so each step's are added, scaled, to
// a second set of registers. One warpgroup does that while the other multiplies.
class LoopFloat8 {
  static_assert(kStepBytes == kScaleBlock);
  static constexpr int kMaxRows = 128;
  static constexpr int kMaxBlocks = 2;

 public:
  struct Extra {
    float a[kMaxRows];
    float b[kMaxBlocks];
  };

  explicit LoopFloat8(const Product& p)
      : a_scale_(p.a_block_scale), b_scale_(p.b_block_scale), m_(p.m), n_(p.n) {}

  [[nodiscard]] __device__ bool has_extras() const { return bool{a_scale_}; }

  // By a warp. Beyond the operands it repeats their last scales.
  template <typename B>
  __device__ void load_extra(Extra& extra, const Work& work, int step) const {
    const auto copy = [&](float& to, const Matrix& scales, int row) {
      device::async_copy::start<sizeof(float)>(
          device::shared_address(&to), scales.at<float>(work.batch[0], work.batch[1], row, step));
    };
    const int lane = device::lane_index();
#pragma unroll
    for (int row = 0; row < B::kRows; row += kWarpSize)
      copy(extra.a[row + lane], a_scale_, min(work.row + row + lane, m_ - 1));
    if (lane < B::kColumns / kScaleBlock)
      copy(extra.b[lane], b_scale_, min(work.column + lane * kScaleBlock, n_ - 1) / kScaleBlock);
  }

  template <typename B, typename Shared>
  __device__ void multiply(Strip (&sums)[B::kStrips], Shared& shared, Consumer<B>& ring, int group,
                           int steps) const {
    static_assert(B::kRows <= kMaxRows && B::kColumns % kScaleBlock == 0);
    constexpr int kBlocks = B::kColumns / kScaleBlock;
    constexpr int kBlockStrips = kScaleBlock / Strip::kColumns;
    const int row = static_cast<int>(threadIdx.x / kWarpSize - kGroupWarps) * Strip::kRows +
                    device::tile_row(0);
#pragma unroll
    for (Strip& strip : sums) strip = {};
    Strip partial[kBlockStrips];
    const auto tile = [&](int i) -> Tile& { return partial[i / 2].tiles[i % 2]; };
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.take();
      const wgmma::Panel<false> a(shared.stages[stage].a[group * kGroupRows]);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const wgmma::Panel<false> b(shared.stages[stage].b[block * kScaleBlock]);
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < a.kSlices; ++slice)
          wgmma::multiply<wgmma::e4m3, kScaleBlock>(tile, a[slice], b[slice], slice > 0);
        wgmma::commit();
        float scales[2]{1, 1};
        if (has_extras()) {
          const Extra& extra = shared.extras[stage];
          scales[0] = extra.a[row] * extra.b[block];
          scales[1] = extra.a[row + 8] * extra.b[block];
        }
        wgmma::wait<0>();
        pin(partial);
        if (block + 1 == kBlocks) {
          __syncwarp();
          ring.release(shared.signals[stage]);
        }
#pragma unroll
        for (int strip = 0; strip < kBlockStrips; ++strip) {
          Strip::for_each([&](Strip::Index i) {
            sums[block * kBlockStrips + strip][i] += partial[strip][i] * scales[i.half];
          });
        }
        pin(sums);
      }
    }
  }

 private:
  Matrix a_scale_;
  Matrix b_scale_;
  int m_;
  int n_;
};

}  // namespace merganser::matmul::hopper
