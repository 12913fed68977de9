#pragma once

#include "device/async_copy.cuh"
#include "device/wgmma_shared.cuh"
#include "gemm/hopper/ring.cuh"

// How a warpgroup makes its 64 rows of sums from the stages. `start` takes at least one stage, and
// may leave products running for `finish`. A main loop may keep an Extra beside each stage, which a
// warp of its own then loads.
namespace merganser::matmul::hopper {

namespace wgmma = device::wgmma;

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

  template <typename B>
  __device__ __forceinline__ void start(Strip (&sums)[B::kStrips], B::Shared& shared,
                                        Consumer<B>& ring, int group, int steps) const {
    const auto with = [](bool flag, auto visit) {
      flag ? visit(std::true_type{}) : visit(std::false_type{});
    };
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

  template <typename B>
  __device__ __forceinline__ static void finish(Strip (&sums)[B::kStrips], Consumer<B>& ring) {
    wgmma::wait<0>();
    if constexpr (B::kColumns % Strip::kColumns != 0) sums[B::kStrips - 1].tiles[1] = {};
    pin(sums);
    ring.release();
  }

 private:
  template <typename T, bool kTransposedA, bool kTransposedB, typename B>
  __device__ __forceinline__ static void run(Strip (&sums)[B::kStrips], B::Shared& shared,
                                             Consumer<B>& ring, int group, int steps) {
    const auto tile = [&](int i) -> Tile& { return sums[i / 2].tiles[i % 2]; };
    const wgmma::Panel<kTransposedA> first_a(shared.stages[0].a[group * kGroupRows]);
    const wgmma::Panel<kTransposedB> first_b(shared.stages[0].b);
    const auto start_step = [&](bool accumulate) {
      const int offset = ring.take() * sizeof(typename B::Stage);
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < first_a.kSlices; ++slice)
        wgmma::multiply<T, B::kColumns>(tile, (first_a + offset)[slice], (first_b + offset)[slice],
                                        accumulate || slice > 0);
      wgmma::commit();
    };
    // Apart from the loop, so that ptxas sees that the last tile's sums are dead.
    start_step(false);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      start_step(true);
      // This step stays in flight, so the tensor cores always have the next product.
      wgmma::wait<1>();
      ring.release();
    }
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

  // By one thread. Without block scales, these stay.
  __device__ static void set_up(Extra& extra) {
    for (float& scale : extra.a) scale = 1;
    for (float& scale : extra.b) scale = 1;
  }

  // A warp's walk along the scales of a tile. Beyond the operands it repeats their last ones.
  template <typename B>
  class Scales {
   public:
    __device__ Scales(const LoopFloat8& loop, const Work& work)
        : a_step_(loop.a_scale_.stride[kColumnAxis]), b_step_(loop.b_scale_.stride[kColumnAxis]) {
      const auto first = [&](const Matrix& scales, int row) {
        return scales.at<float>(work.batch[0], work.batch[1], row, work.first_step);
      };
      const int lane = device::lane_index();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        a_[i] = first(loop.a_scale_, min(work.row + i * kWarpSize + lane, loop.m_ - 1));
      b_ = first(loop.b_scale_,
                 min(work.column + lane % kMaxBlocks * kScaleBlock, loop.n_ - 1) / kScaleBlock);
    }

    __device__ void load_next(Extra& extra) {
      const auto copy = [](float& to, const float*& from, std::int64_t step) {
        device::async_copy::start<sizeof(float)>(device::shared_address(&to), from);
        from += step;
      };
      const int lane = device::lane_index();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) copy(extra.a[i * kWarpSize + lane], a_[i], a_step_);
      if (lane < kMaxBlocks) copy(extra.b[lane], b_, b_step_);
    }

   private:
    static constexpr int kPerLane = B::kRows / kWarpSize;
    const float* a_[kPerLane];
    const float* b_;
    std::int64_t a_step_;
    std::int64_t b_step_;
  };

  template <typename B>
  [[nodiscard]] __device__ Scales<B> start_extras(const Work& work) const {
    return {*this, work};
  }

  // A warpgroup's own chain of products and additions sets the pace here, so all else that a step
  // needs is done while the one before it multiplies.
  template <typename B>
  __device__ __forceinline__ static void start(Strip (&sums)[B::kStrips], B::Shared& shared,
                                               Consumer<B>& ring, int group, int steps) {
    static_assert(B::kRows <= kMaxRows && B::kColumns % kScaleBlock == 0);
    constexpr int kBlocks = B::kColumns / kScaleBlock;
    constexpr int kBlockStrips = kScaleBlock / Strip::kColumns;
    const unsigned row =
        (threadIdx.x / kWarpSize - kGroupWarps) * Strip::kRows + device::tile_row(0);
    const wgmma::Panel<false> first_a(shared.stages[0].a[group * kGroupRows]);
    const wgmma::Panel<false> first_b(shared.stages[0].b);
    struct Step {
      int offset;
      float a[2];
      float b[kMaxBlocks];
    };
    const auto take = [&] {
      const int stage = ring.take();
      const Extra& extra = shared.extras[stage];
      return Step{static_cast<int>(stage * sizeof(typename B::Stage)),
                  {extra.a[row], extra.a[row + 8]},
                  {extra.b[0], extra.b[1]}};
    };

    clear(sums);
    Strip partial[kBlockStrips];
    const auto tile = [&](int i) -> Tile& { return partial[i / 2].tiles[i % 2]; };
    Step step = take();
#pragma unroll 1
    do {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const wgmma::Panel<false> a = first_a + step.offset;
        const wgmma::Panel<false> b = first_b + step.offset + block * kScaleBlock * kStepBytes;
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < a.kSlices; ++slice)
          wgmma::multiply<wgmma::e4m3, kScaleBlock>(tile, a[slice], b[slice], slice > 0);
        wgmma::commit();
        const float scales[] = {step.a[0] * step.b[block], step.a[1] * step.b[block]};
        const bool last = block + 1 == kBlocks;
        if (last) {
          __syncwarp();  // Every lane has read this stage's scales.
          if (steps > 1) step = take();
        }
        wgmma::wait<0>();
        pin(partial);
        if (last) ring.release();
#pragma unroll
        for (int strip = 0; strip < kBlockStrips; ++strip) {
          Strip::for_each([&](Strip::Index i) {
            sums[block * kBlockStrips + strip][i] += partial[strip][i] * scales[i.half];
          });
        }
        pin(sums);
      }
    } while (--steps > 0);
  }

  template <typename B>
  __device__ static void finish(Strip (& /*sums*/)[B::kStrips], Consumer<B>& /*ring*/) {}

 private:
  Matrix a_scale_;
  Matrix b_scale_;
  int m_;
  int n_;
};

}  // namespace merganser::matmul::hopper
