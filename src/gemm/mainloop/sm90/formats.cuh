#pragma once

#include "device/sm90/wgmma.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm90/block.cuh"

// The operands' formats. Each has the main loop in which a consumer warpgroup accumulates its 64
// rows: `start` takes at least one stage, and may leave wgmmas in flight for `finish`. A format may
// keep StageScales beside each stage, which the producer then loads.
namespace merganser::matmul::sm90 {

namespace wgmma = device::wgmma;

// For bfloat16 and float16. The loop is a few dozen instructions, so one kernel holds it for both
// dtypes and all four layouts.
class Format16Bit {
 public:
  struct StageScales {};

  explicit Format16Bit(const Product& p)
      : half_(p.a.dtype == DType::float16),
        a_transposed_(major_of(p.a, p.m, p.k) == Major::mn),
        b_transposed_(major_of(p.b, p.n, p.k) == Major::mn) {}

  template <typename Tile>
  __device__ __forceinline__ void start(Strip (&acc)[Tile::kStrips], auto& shared,
                                        PipelineConsumer<Tile>& pipeline, int warpgroup,
                                        int k_tiles) const {
    const auto with = [](bool flag, auto visit) {
      flag ? visit(std::true_type{}) : visit(std::false_type{});
    };
    with(half_, [&](auto half) {
      with(a_transposed_, [&](auto a_transposed) {
        with(b_transposed_, [&](auto b_transposed) {
          using T = std::conditional_t<decltype(half)::value, device::fp16, device::bf16>;
          run<T, decltype(a_transposed)::value, decltype(b_transposed)::value>(
              acc, shared, pipeline, warpgroup, k_tiles);
        });
      });
    });
  }

  template <typename Tile>
  __device__ __forceinline__ static void finish(Strip (&acc)[Tile::kStrips],
                                                PipelineConsumer<Tile>& pipeline) {
    wgmma::wait<0>();
    if constexpr (Tile::kColumns % Strip::kColumns != 0) acc[Tile::kStrips - 1].fragments[1] = {};
    pin(acc);
    pipeline.release();
  }

 private:
  template <typename T, bool kTransposedA, bool kTransposedB, typename Tile>
  __device__ __forceinline__ static void run(Strip (&acc)[Tile::kStrips], auto& shared,
                                             PipelineConsumer<Tile>& pipeline, int warpgroup,
                                             int k_tiles) {
    const auto fragment = [&](int i) -> AccFragment& { return acc[i / 2].fragments[i % 2]; };
    const wgmma::SmemTile<kTransposedA> first_a(shared.stages[0].a[warpgroup * kWarpgroupRows]);
    const wgmma::SmemTile<kTransposedB> first_b(shared.stages[0].b);
    const auto issue = [&](bool accumulate) {
      const int offset = pipeline.wait() * sizeof(typename Tile::Stage);
      wgmma::fence();
#pragma unroll
      for (int slice = 0; slice < first_a.kSlices; ++slice)
        wgmma::mma<T, Tile::kColumns>(fragment, (first_a + offset)[slice],
                                      (first_b + offset)[slice], accumulate || slice > 0);
      wgmma::commit();
    };
    // Apart from the loop, so that ptxas sees that the last tile's accumulator is dead.
    issue(false);
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) {
      issue(true);
      // K tile i stays in flight while i - 1 is released, so the tensor cores never idle.
      wgmma::wait<1>();
      pipeline.release();
    }
  }

  bool half_;
  bool a_transposed_;
  bool b_transposed_;
};

// For float8. The tensor cores accumulate it with too few bits, so each K tile's product is
// promoted: scaled, and added to a second accumulator. One warpgroup promotes while the other
// multiplies.
class FormatFloat8 {
  static_assert(kTileKBytes == kScaleBlock);
  static constexpr int kMaxRows = 128;
  static constexpr int kMaxBlocks = 2;

 public:
  struct StageScales {
    float a[kMaxRows];
    float b[kMaxBlocks];
  };

  explicit FormatFloat8(const Product& /*p*/) {}

  // A warpgroup's own chain of wgmmas and promotions sets the pace here, so all else that a K tile
  // needs is done while the one before it multiplies.
  template <typename Tile>
  __device__ __forceinline__ static void start(Strip (&acc)[Tile::kStrips], auto& shared,
                                               PipelineConsumer<Tile>& pipeline, int warpgroup,
                                               int k_tiles) {
    static_assert(Tile::kRows <= kMaxRows && Tile::kColumns % kScaleBlock == 0);
    constexpr int kBlocks = Tile::kColumns / kScaleBlock;
    constexpr int kBlockStrips = kScaleBlock / Strip::kColumns;
    const unsigned row =
        (threadIdx.x / kWarpSize - kWarpgroupWarps) * Strip::kRows + device::fragment_row(0);
    const wgmma::SmemTile<false> first_a(shared.stages[0].a[warpgroup * kWarpgroupRows]);
    const wgmma::SmemTile<false> first_b(shared.stages[0].b);
    struct KTile {
      int offset;
      float a[2];
      float b[kMaxBlocks];
    };
    const auto next_k_tile = [&] {
      const int stage = pipeline.wait();
      const StageScales& stage_scales = shared.scales[stage];
      return KTile{static_cast<int>(stage * sizeof(typename Tile::Stage)),
                   {stage_scales.a[row], stage_scales.a[row + 8]},
                   {stage_scales.b[0], stage_scales.b[1]}};
    };

    clear(acc);
    Strip partial[kBlockStrips];
    const auto fragment = [&](int i) -> AccFragment& { return partial[i / 2].fragments[i % 2]; };
    KTile current = next_k_tile();
#pragma unroll 1
    do {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const wgmma::SmemTile<false> a = first_a + current.offset;
        const wgmma::SmemTile<false> b =
            first_b + current.offset + block * kScaleBlock * kTileKBytes;
        wgmma::fence();
#pragma unroll
        for (int slice = 0; slice < a.kSlices; ++slice)
          wgmma::mma<wgmma::e4m3, kScaleBlock>(fragment, a[slice], b[slice], slice > 0);
        wgmma::commit();
        const float scales[] = {current.a[0] * current.b[block], current.a[1] * current.b[block]};
        const bool last = block + 1 == kBlocks;
        if (last) {
          __syncwarp();  // Every lane has read this stage's scales.
          if (k_tiles > 1) current = next_k_tile();
        }
        wgmma::wait<0>();
        pin(partial);
        if (last) pipeline.release();
#pragma unroll
        for (int strip = 0; strip < kBlockStrips; ++strip) {
          Strip::for_each([&](Strip::Index i) {
            acc[block * kBlockStrips + strip][i] += partial[strip][i] * scales[i.half];
          });
        }
        pin(acc);
      }
    } while (--k_tiles > 0);
  }

  template <typename Tile>
  __device__ static void finish(Strip (& /*acc*/)[Tile::kStrips],
                                PipelineConsumer<Tile>& /*pipeline*/) {}
};

}  // namespace merganser::matmul::sm90
