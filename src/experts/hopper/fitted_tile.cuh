#pragma once

#include "device/shared_tile.cuh"
#include "device/wgmma_shared.cuh"
#include "experts/hopper/task.cuh"
#include "gemm/epilogue/activations.cuh"
#include "gemm/hopper/ring.cuh"

namespace merganser::experts::hopper {

namespace dense = matmul::hopper;

// A tile as tall as its task, in slices of 16 rows. wgmma's rows are fixed and its columns are
// not, so this makes the transposed product: a warpgroup takes all the rows, and 64 columns of each
// half of the tile. A lane then holds each gate with its up.
struct FittedTile {
  static constexpr int kRows = kFittedRows;
  static constexpr int kColumns = kFittedColumns;
  static constexpr int kBoxRows = 32;
  static constexpr bool kScaled = false;
  static constexpr bool kMayCutDepth = false;
  static constexpr int kGroups = 2;
  static constexpr int kConsumerWarps = kGroups * dense::kGroupWarps;
  static constexpr int kThreads = (dense::kGroupWarps + kConsumerWarps) * kWarpSize;
  static constexpr int kStages = 4;

  struct alignas(1024) Stage {
    char a[kRows][kStepBytes];
    char b[kColumns][kStepBytes];
  };
  struct Signals {
    device::Handover<> filled;
    device::Handover<> emptied;
  };
  using Cursor = device::RingCursor<Signals, kStages>;
  using Staging = device::SwizzledMatrix<2 * kSliceRows>;

  struct Shared {
    Stage stages[kStages];
    Staging staging[kGroups][2];
    Signals signals[kStages];
    Tasks<kStages> tasks;
    device::Handover<> wanted;
  };

  struct Options {
    int columns;  // of the product, or of each half
    bool is_float16;
    bool weights_transposed;
    Activation activation;
    matmul::GateClamp clamp;
    matmul::Matrix sums;   // may be absent
    matmul::Matrix gated;  // likewise

    Options(const matmul::Product& p, const matmul::Fusion& fusion)
        : columns(p.pairs_halves ? p.n / 2 : p.n),
          is_float16(p.a.dtype == DType::float16),
          weights_transposed(matmul::major_of(p.b, p.n, p.k) == matmul::Major::rows),
          activation(fusion.activation),
          clamp(fusion.clamp()),
          sums(p.pairs_halves ? fusion.pre_activation : fusion.out),
          gated(p.pairs_halves ? fusion.out : matmul::Matrix{}) {}
  };

  class Multiplier;
};

class FittedTile::Multiplier {
  using Tile = device::Tile;
  using Ring = dense::Consumer<FittedTile>;
  static constexpr int kSlices = kRows / kSliceRows;
  static constexpr int kHalfColumns = kColumns / 2;
  using Half = Tile[kSlices];

 public:
  __device__ Multiplier(const Options& options, Shared& shared, int warp)
      : o_(options), shared_(shared), warp_(warp) {}

  [[nodiscard]] __device__ static bool takes_part(const Task& task) { return task.rows > 0; }

  __device__ __forceinline__ void run(const Task& task, int steps, Ring& ring) {
    const int rows = device::uniform(task.rows);
    Half halves[2]{};
    multiply<1, kSlices>(halves, ceil_div(rows, kSliceRows), steps, ring);

    const auto write_half = [&](int half, const matmul::Matrix& to, int gap, int skipped) {
      const int column = task.column + group() * kGroupRows;
      const matmul::Place area{.row = task.row,
                               .column = column + gap,
                               .rows = rows,
                               .columns = o_.columns - column - skipped};
      o_.is_float16 ? write<device::fp16>(halves[half], to, area)
                    : write<device::bf16>(halves[half], to, area);
    };
    if (o_.sums) {
      if (o_.clamp) [[unlikely]]
        for_each_pair(halves, rows, [&](float& gate, float& up) { o_.clamp.round_away(gate, up); });
      write_half(0, o_.sums, 0, 0);
      write_half(1, o_.sums, o_.gated ? o_.columns : kHalfColumns, o_.gated ? 0 : kHalfColumns);
    }
    if (o_.gated) {
      apply_gate(halves, rows);
      write_half(0, o_.gated, 0, 0);
    }
  }

  __device__ static void finish() {}

 private:
  [[nodiscard]] __device__ int group() const { return warp_ / dense::kGroupWarps; }

  // Each count of slices, dtype and layout has a loop of its own.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void multiply(Half (&halves)[2], int slices, int steps,
                                           Ring& ring) const {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2;
      slices <= kMiddle ? multiply<kLeast, kMiddle>(halves, slices, steps, ring)
                        : multiply<kMiddle + 1, kMost>(halves, slices, steps, ring);
    } else if (o_.is_float16) {
      o_.weights_transposed ? loop<device::fp16, true, kMost>(halves, steps, ring)
                            : loop<device::fp16, false, kMost>(halves, steps, ring);
    } else {
      o_.weights_transposed ? loop<device::bf16, true, kMost>(halves, steps, ring)
                            : loop<device::bf16, false, kMost>(halves, steps, ring);
    }
  }

  template <typename T, bool kTransposed, int kCount>
  __device__ __forceinline__ void loop(Half (&halves)[2], int steps, Ring& ring) const {
    namespace wgmma = device::wgmma;
    const wgmma::Panel<false> rows(shared_.stages[0].a);
    const wgmma::Panel<kTransposed> weights(shared_.stages[0].b[group() * kGroupRows]);
    Tile sums[2][kCount];  // Shared with the other widths, they would serialise the products.
    const auto start_step = [&](bool accumulate) {
      const int offset = ring.take() * sizeof(Stage);
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < 2 * rows.kSlices; ++i) {
        wgmma::multiply<T, kCount * kSliceRows>(
            [&](int slice) -> Tile& { return sums[i % 2][slice]; },
            (weights + (offset + i % 2 * kHalfColumns * kStepBytes))[i / 2], (rows + offset)[i / 2],
            accumulate || i >= 2);
      }
      wgmma::commit();
    };
    start_step(false);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      start_step(true);
      wgmma::wait<1>();
      ring.release();
    }
    wgmma::wait<0>();
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      device::pin(sums[i % 2][i / 2]);
      halves[i % 2][i / 2] = sums[i % 2][i / 2];
    }
    ring.release();
  }

  // Calls change(gate, up) for each of the lane's pairs in the slices that are written.
  template <typename Change>
  __device__ __forceinline__ static void for_each_pair(Half (&halves)[2], int rows,
                                                       Change&& change) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      if (i % 2 == 0 && i * kSliceRows >= rows) break;
#pragma unroll
      for (int j = 0; j < sizeof(Tile) / sizeof(float); ++j)
        change(halves[0][i].x[j], halves[1][i].x[j]);
    }
  }

  __device__ __forceinline__ void apply_gate(Half (&halves)[2], int rows) const {
    if (o_.clamp) [[unlikely]]
      for_each_pair(halves, rows, [&](float& gate, float& up) { o_.clamp.apply(gate, up); });
    matmul::with_function<true>(o_.activation, [&](auto function) {
      for_each_pair(halves, rows, [&](float& gate, float up) {
        gate = function.gate(gate).value * function.up(up).value;
      });
    });
  }

  // The warpgroup transposes its sums in shared memory, two slices at a time, so that eight lanes
  // store a line of one row. Its two buffers take turns, so one barrier is enough for each.
  template <typename T>
  __device__ __forceinline__ void write(const Half& sums, const matmul::Matrix& to,
                                        const matmul::Place& area) {
    constexpr int kPiece = 8;
    constexpr int kSliceBytes = sizeof(Staging) / 2;
    const int warp = warp_ % dense::kGroupWarps;
    const int row = (warp * kWarpSize + device::lane_index()) / 8;
    const int column = device::lane_index() % 8 * kPiece;
    const int rows = column < area.columns ? area.rows - row : 0;
    Staging& staging = shared_.staging[group()][0];
    const std::uint32_t put = staging.lane_address(0, warp * device::kTile);
    const std::uint32_t get = device::shared_address(staging.at(row, column));
    T* line = to.at<T>(0, 0, area.row + row) + area.column + column;
#pragma unroll
    for (int i = 0; i < kSlices; i += 2) {
      if (i * kSliceRows >= area.rows) break;
      buffer_ ^= sizeof(Staging);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        store_transposed(device::pack<T>(sums[i + j]), put + buffer_ + j * kSliceBytes);
      device::sync_group(1 + group(), dense::kGroupWarps * kWarpSize);
      const uint4 pieces[] = {*device::shared_pointer<uint4>(get + buffer_),
                              *device::shared_pointer<uint4>(get + buffer_ + kSliceBytes)};
#pragma unroll
      for (int j = 0; j < 2; ++j, line += kSliceRows * to.stride[matmul::kRowAxis])
        store_if((i + j) * kSliceRows < rows, line, pieces[j]);
    }
  }

  template <typename T>
  __device__ static void store_transposed(const device::PackedTile<T>& tile,
                                          std::uint32_t address) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(tile.x[0]), "r"(tile.x[2]), "r"(tile.x[1]), "r"(tile.x[3])
        : "memory");
  }

  // A branch here would keep the two loads from overlapping.
  __device__ static void store_if(bool stores, void* to, uint4 piece) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int{stores}),
        "l"(__cvta_generic_to_global(to)), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w)
        : "memory");
  }

  const Options& o_;
  Shared& shared_;
  int warp_;
  unsigned buffer_ = 0;  // its offset
};

}  // namespace merganser::experts::hopper
