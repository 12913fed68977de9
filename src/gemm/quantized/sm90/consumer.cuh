#pragma once

#include "gemm/epilogue/fused.cuh"
#include "gemm/mainloop/sm90/split_k.cuh"
#include "gemm/quantized/sm90/mainloop.cuh"

namespace merganser::matmul::quantized::sm90 {

// 32 tokens of a warp's 32 columns, on their way from one layout to the other.
struct alignas(128) Slab {
  float values[Strip::kColumns][Strip::kColumns];

  // The swizzle keeps both the stores and the loads free of bank conflicts.
  __device__ static constexpr unsigned offset(unsigned token, unsigned column) {
    return token * 128 + (column * 4 ^ (token & 6) * 16 ^ token % 2 * 64);
  }

  // A lane's way to its elements: those whose token and column differ from the first's by bits
  // that the first's lack. It is pinned, or every address would be kept through the main loop.
  struct Lane {
    std::uint32_t first;

    __device__ Lane(Slab& slab, int token, int column)
        : first(device::shared_address(&slab) + offset(token, column)) {
      device::pin(first);
    }
    template <typename Value>
    __device__ Value& at(unsigned tokens, unsigned columns) const {
      return *device::shared_pointer<Value>((first ^ offset(tokens, columns) % 128) + tokens * 128);
    }
  };
};

// The Tile for a quantised weight. It swaps A and B, so that the weight is
// wgmma's operand in registers, where it is decoded, and the tokens are its N. Each warp has 32 of
// the product's columns and all of the tokens. Two neighbours then swap theirs for the epilogue's
// Patches, 32 tokens at a time.
template <typename Loop>
struct QuantizedTile {
  static constexpr int kTokens = Loop::kTokens;
  static constexpr bool kTransposed = Loop::kTransposed;
  static constexpr int kRows = kTokens;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kConsumerWarps = kColumns / Strip::kColumns;
  static constexpr int kStrips = kTokens / kFragmentSize;  // two for each 32 tokens

  using Stage = Loop::Stage;
  struct StageScales {};

  struct Staging {
    StagingBuffer strips[kConsumerWarps][2];
    Slab slabs[kConsumerWarps];
  };
  static constexpr int kStages = ((226 << 10) - sizeof(Staging)) / sizeof(Stage);

  int columns;  // of the product, or of each half
  bool pairs_halves;
  Loop mainloop;
  ForwardEpilogue epilogue;

  QuantizedTile(const Product& p, const Loop& loop, const Fusion& fusion)
      : columns(p.pairs_halves ? p.n / 2 : p.n),
        pairs_halves(p.pairs_halves),
        mainloop(loop),
        epilogue(p, fusion, Tier::sm90) {}

  template <typename Block>
  class Consumer {
   public:
    __device__ Consumer(const QuantizedTile& tile, const Block& block, int warp)
        : tile_(tile), block_(block), warp_(warp), io_(block.shared.staging.strips[warp]) {
      if (warp == 0 && device::elect_one()) tile.epilogue.prefetch_maps();
    }

    [[nodiscard]] __device__ bool takes_part(const Place& output) const {
      return output.rows > 0 && output.column < tile_.columns;
    }

    __device__ __forceinline__ void run(Block::Cursor& cursor,
                                        PipelineConsumer<QuantizedTile>& pipeline) {
      const Place tile = cursor.output();
      const int tokens = min(device::uniform(tile.rows), kTokens);
      Strip acc[kStrips]{};
      tile_.mainloop.run(acc, block_.shared.stages,
                         {columns_in(tile), tokens, cursor.work().first_k_tile, cursor.k_tiles()},
                         pipeline);

      // To split-K, each 32 tokens are a patch of 64 columns.
      Place own{.rows = 1, .columns = 2 * tokens};
      if (Block::Scheduler::kSplitsK && block_.tiling.splits > 1) {
        const SplitKReducer<QuantizedTile, kStrips == 2 ? 4 : 1> split_k(
            block_.shared.stages, warp_, pair(), block_.tiling, block_.coord);
        split_k.narrow(own, false);
        split_k.reduce(acc, own, false);
      }
      Place area = cursor.output();
      area.row += own.column / 2;
      area.rows = own.columns / 2;
      const int patch_columns = (tile_.pairs_halves ? 1 : 2) * Strip::kColumns;
      area.column += pair() * patch_columns;
      area.columns = min(tile_.columns - area.column, patch_columns);
      if (area.columns > 0) finish(acc, area);
    }

    __device__ void finish() { io_.finish(); }

   private:
    [[nodiscard]] __device__ int pair() const { return warp_ / 2; }
    [[nodiscard]] __device__ int member() const { return warp_ % 2; }

    // With halves, one of a pair has gates and the other their ups.
    [[nodiscard]] __device__ WarpColumns columns_in(const Place& tile) const {
      const unsigned half = tile_.pairs_halves ? member() : warp_ / kWarpgroupWarps;
      const unsigned index = tile_.pairs_halves ? pair() : warp_ % kWarpgroupWarps;
      return {half, index * Strip::kColumns, tile.column + half * kHalfColumns};
    }

    // `area` is the pair's.
    __device__ __forceinline__ void finish(Strip (&acc)[kStrips], const Place& area) {
      constexpr int kFirstBarrier = 2;  // after split-K's
      const auto sync_pair = [&] {
        device::named_barrier_sync(kFirstBarrier + pair(), 2 * kWarpSize);
      };
      Slab* const slabs = &block_.shared.staging.slabs[2 * pair()];
#pragma unroll 1
      for (int round = 0; round * Strip::kColumns < area.rows; ++round) {
        sync_pair();
        put(slabs[member()], acc[0], acc[1]);
        // The rest move up, which leaves the epilogue a patch's registers more than `pick` would.
#pragma unroll
        for (int i = 2; i < kStrips; ++i) acc[i - 2] = acc[i];
        sync_pair();
        Place rows = area;
        const int skipped = round * Strip::kColumns + member() * Strip::kRows;
        rows.row += skipped;
        rows.rows = min(area.rows - skipped, Strip::kRows);
        if (rows.rows <= 0) continue;
        Patch patch{.strips = {get(slabs[0]), get(slabs[1])}};
        patch.cover(rows, tile_.pairs_halves ? tile_.columns : 0);
        tile_.epilogue(patch, io_);
      }
    }

    // A lane's four columns are the two rows of each strip, whose columns are tokens.
    __device__ __forceinline__ void put(Slab& slab, const Strip& first, const Strip& second) const {
      const int bits = bits_of(tile_.mainloop.format);
      const Slab::Lane lane(slab, device::fragment_column(0),
                            kTransposed ? transposed_column(bits) : 4 * device::fragment_row(0));
#pragma unroll
      for (int slot = 0; slot < 8; ++slot) {
        const int token = slot / 2 * 8 + slot % 2;
        const float own[] = {first[{0, slot}], first[{1, slot}], second[{0, slot}],
                             second[{1, slot}]};
        if constexpr (kTransposed) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            lane.at<float>(token, i / 2 * kFragmentSize + i % 2 * (bits == 4 ? 8 : 1)) = own[i];
        } else {
          lane.at<float4>(token, 0) = {own[0], own[1], own[2], own[3]};
        }
      }
    }

    __device__ __forceinline__ Strip get(Slab& slab) const {
      const Slab::Lane lane(slab, member() * Strip::kRows + device::fragment_row(0),
                            device::fragment_column(0));
      return Strip::from([&](Strip::Index i) {
        const float2 pair = lane.at<float2>(8 * i.half, i.slot / 2 * 8);
        return i.slot % 2 == 0 ? pair.x : pair.y;
      });
    }

    const QuantizedTile& tile_;
    const Block& block_;
    int warp_;
    StripIo<Tier::sm90, 2> io_;
  };
};

}  // namespace merganser::matmul::quantized::sm90
