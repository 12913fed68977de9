#pragma once

#include "device/sm90/wgmma.cuh"
#include "device/smem_tile.cuh"
#include "gemm/epilogue/activations.cuh"
#include "gemm/epilogue/fused.cuh"
#include "gemm/grouped/sm90/scheduler.cuh"
#include "gemm/mainloop/sm90/consumer.cuh"
#include "gemm/mainloop/sm90/pipeline.cuh"

namespace merganser::matmul::grouped::sm90 {

// The dense kernel's main loop and epilogue: a warpgroup for each 64 rows.
template <int kTileRows, int kTileColumns, typename Mainloop>
struct DenseTile : TileConfig<kTileRows, kTileColumns, typename Mainloop::StageScales> {
  using Dense = TileConfig<kTileRows, kTileColumns, typename Mainloop::StageScales>;
  static constexpr int kBoxRows = kWarpgroupRows;
  static constexpr bool kScaled = std::is_same_v<Mainloop, MainloopFloat8>;
  static constexpr bool kTakesRaggedK = !kScaled;

  struct Shared {
    Dense::Stage stages[Dense::kStages];
    StagingBuffer staging[Dense::kConsumerWarps][Dense::kStagingBuffers];
    Dense::Pipeline pipeline;
    Mainloop::StageScales scales[Dense::kStages];
    WorkTileQueue<Dense::kStages> queue;
    device::Mbarrier<> next_wanted;
  };

  struct Options {
    int columns;  // of the product, or of each half
    bool pairs_halves;
    Mainloop mainloop;
    ForwardEpilogue epilogue;

    Options(const Product& p, const Fusion& fusion)
        : columns(p.pairs_halves ? p.n / 2 : p.n),
          pairs_halves(p.pairs_halves),
          mainloop(p),
          epilogue(p, fusion, Tier::sm90) {}
  };

  class Consumer {
   public:
    __device__ Consumer(const Options& options, Shared& shared, int warp)
        : o_(options), shared_(shared), warp_(warp), io_(shared.staging[warp]) {
      if (warp == 0 && device::elect_one()) o_.epilogue.prefetch_maps();
    }

    // A warpgroup without rows leaves the tensor cores to the other.
    [[nodiscard]] __device__ bool takes_part(const WorkTile& work) const {
      return work.rows > warpgroup() * kWarpgroupRows && work.column < o_.columns;
    }

    __device__ __forceinline__ void run(const WorkTile& work, int k_tiles,
                                        PipelineConsumer<DenseTile>& pipeline) {
      WarpAccumulator<Dense::kStrips> acc;
      o_.mainloop.start(acc.strips, shared_, pipeline, warpgroup(), k_tiles);

      const Place area = area_of(work);
      acc.cover(area, o_.pairs_halves ? o_.columns : 0);
      using Loaded = decltype(o_.epilogue.load_ahead(acc));
      const Loaded loaded = area.rows > 0 ? o_.epilogue.load_ahead(acc) : Loaded{};

      o_.mainloop.finish(acc.strips, pipeline);
      if (k_tiles == 0) [[unlikely]]
        clear(acc.strips);
      if (area.rows > 0) o_.epilogue(acc, io_, loaded);
    }

    __device__ void finish() { io_.finish(); }

   private:
    [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

    [[nodiscard]] __device__ Place area_of(const WorkTile& work) const {
      constexpr int kWarpRows = Strip::kRows;
      return {.batch = {0, work.group},
              .row = work.row + warp_ * kWarpRows,
              .column = work.column,
              .rows = min(work.rows - warp_ * kWarpRows, kWarpRows),
              .columns = min(o_.columns - work.column, kTileColumns / (o_.pairs_halves ? 2 : 1))};
    }

    const Options& o_;
    Shared& shared_;
    int warp_;
    Dense::Io io_;
  };
};

// Swap-AB: a tile as tall as its work, in slices of 16 rows. wgmma's M is fixed and its N is not,
// so this computes the transposed product: a warpgroup takes all the rows, and 64 columns of each
// half of the tile. A lane then holds each gate with its up.
struct SwapAbTile {
  static constexpr int kRows = kSwapAbRows;
  static constexpr int kColumns = kSwapAbColumns;
  static constexpr int kBoxRows = 32;
  static constexpr bool kScaled = false;
  static constexpr bool kTakesRaggedK = false;
  static constexpr int kConsumerWarpgroups = 2;
  static constexpr int kConsumerWarps = kConsumerWarpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (kWarpgroupWarps + kConsumerWarps) * kWarpSize;
  static constexpr int kStages = 4;

  struct alignas(1024) Stage {
    char a[kRows][kTileKBytes];
    char b[kColumns][kTileKBytes];
  };
  using Pipeline = device::Pipeline<kStages>;

  using Staging = device::SwizzledMatrix<2 * kSliceRows>;

  struct Shared {
    Stage stages[kStages];
    Staging staging[kConsumerWarpgroups][2];
    Pipeline pipeline;
    WorkTileQueue<kStages> queue;
    device::Mbarrier<> next_wanted;
  };

  struct Options {
    int columns;  // of the product, or of each half
    bool is_float16;
    bool weights_transposed;
    Activation activation;
    GateClamp clamp;
    Matrix ungated;  // may be absent
    Matrix gated;    // likewise

    Options(const Product& p, const Fusion& fusion)
        : columns(p.pairs_halves ? p.n / 2 : p.n),
          is_float16(p.a.dtype == DType::float16),
          weights_transposed(major_of(p.b, p.n, p.k) == Major::mn),
          activation(fusion.activation),
          clamp(fusion.clamp()),
          ungated(p.pairs_halves ? fusion.pre_activation : fusion.out),
          gated(p.pairs_halves ? fusion.out : Matrix{}) {}
  };

  class Consumer;
};

class SwapAbTile::Consumer {
  static constexpr int kSlices = kRows / kSliceRows;
  static constexpr int kHalfColumns = kColumns / 2;
  using Half = AccFragment[kSlices];

 public:
  __device__ Consumer(const Options& options, Shared& shared, int warp)
      : o_(options), shared_(shared), warp_(warp) {}

  [[nodiscard]] __device__ static bool takes_part(const WorkTile& work) { return work.rows > 0; }

  __device__ __forceinline__ void run(const WorkTile& work, int k_tiles,
                                      PipelineConsumer<SwapAbTile>& pipeline) {
    const int rows = device::uniform(work.rows);
    Half halves[2]{};
    multiply<1, kSlices>(halves, ceil_div(rows, kSliceRows), k_tiles, pipeline);

    const auto write_half = [&](int half, const Matrix& to, int gap, int skipped) {
      const int column = work.column + warpgroup() * kWarpgroupRows;
      const Place area{.row = work.row,
                       .column = column + gap,
                       .rows = rows,
                       .columns = o_.columns - column - skipped};
      o_.is_float16 ? write<device::fp16>(halves[half], to, area)
                    : write<device::bf16>(halves[half], to, area);
    };
    if (o_.ungated) {
      if (o_.clamp) [[unlikely]]
        for_each_pair(halves, rows, [&](float& gate, float& up) { o_.clamp.round_away(gate, up); });
      write_half(0, o_.ungated, 0, 0);
      write_half(1, o_.ungated, o_.gated ? o_.columns : kHalfColumns, o_.gated ? 0 : kHalfColumns);
    }
    if (o_.gated) {
      apply_gate(halves, rows);
      write_half(0, o_.gated, 0, 0);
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
    } else if (o_.is_float16) {
      o_.weights_transposed ? mainloop<device::fp16, true, kMost>(halves, k_tiles, pipeline)
                            : mainloop<device::fp16, false, kMost>(halves, k_tiles, pipeline);
    } else {
      o_.weights_transposed ? mainloop<device::bf16, true, kMost>(halves, k_tiles, pipeline)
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
    if (o_.clamp) [[unlikely]]
      for_each_pair(halves, rows, [&](float& gate, float& up) { o_.clamp.apply(gate, up); });
    with_function<true>(o_.activation, [&](auto function) {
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
    constexpr int kSliceBytes = sizeof(Staging) / 2;
    const int warp = warp_ % kWarpgroupWarps;
    const int row = (warp * kWarpSize + device::lane_index()) / 8;
    const int column = device::lane_index() % 8 * kVector;
    const int rows = column < area.columns ? area.rows - row : 0;
    Staging& staging = shared_.staging[warpgroup()][0];
    const std::uint32_t put = staging.lane_address(0, warp * device::kFragmentSize);
    const std::uint32_t get = device::shared_address(staging.at(row, column));
    T* line = to.at<T>(0, 0, area.row + row) + area.column + column;
#pragma unroll
    for (int i = 0; i < kSlices; i += 2) {
      if (i * kSliceRows >= area.rows) break;
      buffer_ ^= sizeof(Staging);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        store_transposed(device::pack<T>(acc[i + j]), put + buffer_ + j * kSliceBytes);
      device::named_barrier_sync(1 + warpgroup(), kWarpgroupWarps * kWarpSize);
      const uint4 vectors[] = {*device::shared_pointer<uint4>(get + buffer_),
                               *device::shared_pointer<uint4>(get + buffer_ + kSliceBytes)};
#pragma unroll
      for (int j = 0; j < 2; ++j, line += kSliceRows * to.stride[kRowAxis])
        store_if((i + j) * kSliceRows < rows, line, vectors[j]);
    }
  }

  template <typename T>
  __device__ static void store_transposed(const device::OperandFragment<T>& tile,
                                          std::uint32_t address) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(tile.x[0]), "r"(tile.x[2]), "r"(tile.x[1]), "r"(tile.x[3])
        : "memory");
  }

  // A branch here would keep the two loads from overlapping.
  __device__ static void store_if(bool stores, void* to, uint4 vector) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int{stores}),
        "l"(__cvta_generic_to_global(to)), "r"(vector.x), "r"(vector.y), "r"(vector.z),
        "r"(vector.w)
        : "memory");
  }

  const Options& o_;
  Shared& shared_;
  int warp_;
  unsigned buffer_ = 0;  // its offset
};

}  // namespace merganser::matmul::grouped::sm90
