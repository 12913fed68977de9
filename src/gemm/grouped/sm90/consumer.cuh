#pragma once

#include "device/global_memory.cuh"
#include "device/sm90/wgmma.cuh"
#include "device/smem_tile.cuh"
#include "gemm/epilogue/activations.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/grouped/sm90/config.h"
#include "gemm/mainloop/sm90/block.cuh"

namespace merganser::matmul::grouped::sm90 {

// Swap-AB: a tile as tall as its work, in slices of 16 rows. wgmma's M is fixed and its N is not,
// so this computes the transposed product: a warpgroup takes all the rows, and 64 columns of each
// half of the tile. A lane then holds each gate with its up.
struct SwapAbTile {
  static constexpr int kRows = kSwapAbRows;
  static constexpr int kColumns = kSwapAbColumns;
  static constexpr int kBoxRows = 32;
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kStages = 4;

  struct alignas(1024) Stage {
    char a[kRows][kTileKBytes];
    char b[kColumns][kTileKBytes];
  };
  struct StageScales {};
  using Buffer = device::SwizzledMatrix<2 * kSliceRows>;
  using Staging = Buffer[kConsumerWarps / kWarpgroupWarps][2];

  int columns;  // of the product, or of each half
  bool is_float16;
  bool weights_transposed;
  Activation activation;
  GateClamp clamp;
  Matrix ungated;  // may be absent
  Matrix gated;    // likewise

  SwapAbTile(const Product& p, const Fusion& fusion)
      : columns(p.pairs_halves ? p.n / 2 : p.n),
        is_float16(p.a.dtype == DType::float16),
        weights_transposed(major_of(p.b, p.n, p.k) == Major::mn),
        activation(fusion.activation),
        clamp(fusion.clamp()),
        ungated(p.pairs_halves ? fusion.pre_activation : fusion.out),
        gated(p.pairs_halves ? fusion.out : Matrix{}) {}

  template <typename Block>
  class Consumer;
};

template <typename Block>
class SwapAbTile::Consumer {
  static constexpr int kSlices = kRows / kSliceRows;
  static constexpr int kHalfColumns = kColumns / 2;
  using Half = AccFragment[kSlices];

 public:
  __device__ Consumer(const SwapAbTile& tile, const Block& block, int warp)
      : tile_(tile), shared_(block.shared), warp_(warp) {}

  [[nodiscard]] __device__ static bool takes_part(const Place& output) { return output.rows > 0; }

  __device__ __forceinline__ void run(Block::Cursor& cursor,
                                      PipelineConsumer<SwapAbTile>& pipeline) {
    const Place work = cursor.output();
    const int rows = device::uniform(work.rows);
    Half halves[2]{};
    multiply<1, kSlices>(halves, ceil_div(rows, kSliceRows), cursor.k_tiles(), pipeline);

    const auto write_half = [&](int half, const Matrix& to, int gap, int skipped) {
      const int column = work.column + warpgroup() * kWarpgroupRows;
      const Place area{.row = work.row,
                       .column = column + gap,
                       .rows = rows,
                       .columns = tile_.columns - column - skipped};
      tile_.is_float16 ? write<device::fp16>(halves[half], to, area)
                       : write<device::bf16>(halves[half], to, area);
    };
    if (tile_.ungated) {
      if (tile_.clamp) [[unlikely]]
        for_each_pair(halves, rows,
                      [&](float& gate, float& up) { tile_.clamp.round_away(gate, up); });
      write_half(0, tile_.ungated, 0, 0);
      write_half(1, tile_.ungated, tile_.gated ? tile_.columns : kHalfColumns,
                 tile_.gated ? 0 : kHalfColumns);
    }
    if (tile_.gated) {
      apply_gate(halves, rows);
      write_half(0, tile_.gated, 0, 0);
    }
  }

  __device__ static void finish() {}

 private:
  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  // Each count of slices, dtype and layout has a loop of its own.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void multiply(Half (&halves)[2], int slices, int k_tiles,
                                           PipelineConsumer<SwapAbTile>& pipeline) const {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2;
      slices <= kMiddle ? multiply<kLeast, kMiddle>(halves, slices, k_tiles, pipeline)
                        : multiply<kMiddle + 1, kMost>(halves, slices, k_tiles, pipeline);
    } else if (tile_.is_float16) {
      tile_.weights_transposed ? mainloop<device::fp16, true, kMost>(halves, k_tiles, pipeline)
                               : mainloop<device::fp16, false, kMost>(halves, k_tiles, pipeline);
    } else {
      tile_.weights_transposed ? mainloop<device::bf16, true, kMost>(halves, k_tiles, pipeline)
                               : mainloop<device::bf16, false, kMost>(halves, k_tiles, pipeline);
    }
  }

  template <typename T, bool kTransposed, int kCount>
  __device__ __forceinline__ void mainloop(Half (&halves)[2], int k_tiles,
                                           PipelineConsumer<SwapAbTile>& pipeline) const {
    namespace wgmma = device::wgmma;
    const wgmma::SmemTile<false> rows(shared_.stages[0].a);
    const wgmma::SmemTile<kTransposed> weights(shared_.stages[0].b[warpgroup() * kWarpgroupRows]);
    AccFragment acc[2][kCount];  // Shared with the other widths, they would serialise the MMAs.
    const auto issue = [&](bool accumulate) {
      const int offset = pipeline.wait() * sizeof(Stage);
      wgmma::fence();
#pragma unroll
      for (int i = 0; i < 2 * rows.kSlices; ++i) {
        wgmma::mma<T, kCount * kSliceRows>(
            [&](int slice) -> AccFragment& { return acc[i % 2][slice]; },
            (weights + (offset + i % 2 * kHalfColumns * kTileKBytes))[i / 2],
            (rows + offset)[i / 2], accumulate || i >= 2);
      }
      wgmma::commit();
    };
    issue(false);
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) {
      issue(true);
      wgmma::wait<1>();
      pipeline.release();
    }
    wgmma::wait<0>();
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      device::pin(acc[i % 2][i / 2]);
      halves[i % 2][i / 2] = acc[i % 2][i / 2];
    }
    pipeline.release();
  }

  // Calls change(gate, up) for each of the lane's pairs in the slices that are written.
  template <typename Change>
  __device__ __forceinline__ static void for_each_pair(Half (&halves)[2], int rows,
                                                       Change&& change) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      if (i % 2 == 0 && i * kSliceRows >= rows) break;
#pragma unroll
      for (int j = 0; j < sizeof(AccFragment) / sizeof(float); ++j)
        change(halves[0][i].x[j], halves[1][i].x[j]);
    }
  }

  __device__ __forceinline__ void apply_gate(Half (&halves)[2], int rows) const {
    if (tile_.clamp) [[unlikely]]
      for_each_pair(halves, rows, [&](float& gate, float& up) { tile_.clamp.apply(gate, up); });
    with_function<true>(tile_.activation, [&](auto function) {
      for_each_pair(halves, rows, [&](float& gate, float up) {
        gate = function.gate(gate).value * function.up(up).value;
      });
    });
  }

  // The warpgroup transposes its accumulator in shared memory, two slices at a time, so that eight
  // lanes store a line of one row. Its two buffers alternate, so one barrier is enough for each.
  template <typename T>
  __device__ __forceinline__ void write(const Half& acc, const Matrix& to, const Place& area) {
    constexpr int kVector = 8;
    constexpr int kSliceBytes = sizeof(Buffer) / 2;
    const int warp = warp_ % kWarpgroupWarps;
    const int row = (warp * kWarpSize + device::lane_index()) / 8;
    const int column = device::lane_index() % 8 * kVector;
    const int rows = column < area.columns ? area.rows - row : 0;
    Buffer& staging = shared_.staging[warpgroup()][0];
    const std::uint32_t put = staging.lane_address(0, warp * device::kFragmentSize);
    const std::uint32_t get = device::shared_address(staging.at(row, column));
    T* line = to.at<T>(0, 0, area.row + row) + area.column + column;
#pragma unroll
    for (int i = 0; i < kSlices; i += 2) {
      if (i * kSliceRows >= area.rows) break;
      buffer_ ^= sizeof(Buffer);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        device::stmatrix_transposed(device::pack<T>(acc[i + j]), put + buffer_ + j * kSliceBytes);
      device::named_barrier_sync(1 + warpgroup(), kWarpgroupWarps * kWarpSize);
      const uint4 vectors[] = {*device::shared_pointer<uint4>(get + buffer_),
                               *device::shared_pointer<uint4>(get + buffer_ + kSliceBytes)};
#pragma unroll
      for (int j = 0; j < 2; ++j, line += kSliceRows * to.stride[kRowAxis])
        device::store_if((i + j) * kSliceRows < rows, line, vectors[j]);
    }
  }

  const SwapAbTile& tile_;
  Block::SharedStorage& shared_;
  int warp_;
  unsigned buffer_ = 0;  // its offset
};

}  // namespace merganser::matmul::grouped::sm90
