#pragma once

#include "delta/kda/gates.cuh"
#include "delta/kda/prepare.cuh"

// Prepares a chunk in which a gate resets the state, so that nothing at all may cross it.
//
// The usual path splits each pair's decay into exp G and exp -G, which needs a floor. Here it is
// split at a token between the two, so both factors are at most one. Halving a tile again and again
// gives four sets of such tokens, and a product for each.
namespace merganser::delta {

template <typename T, bool kWithQueries, typename Chunk>
class ExactSlice {
 public:
  __device__ ExactSlice(Chunk& chunk, unsigned slice) : chunk_(chunk), slice_(slice) {
    pin(lane_);  // Or what follows from it would be kept in the registers of the usual path.
  }

  // Replaces the decays by the halvings since each tile's start. A lane takes one tile of a
  // channel.
  __device__ void load_halvings(const KdaProblem& problem, TokenRange rest, int head) const {
    const int column = lane() % kTile;
    const int tile = lane() / kTile;
    const int channel = min(static_cast<int>(slice_) * kTile + column, problem.key_size - 1);
    const GateFunction function(problem, head, channel);
    float sum = 0;
#pragma unroll 1
    for (int row = 0; row < kTile; ++row) {
      if (const int token = tile * kTile + row; token < rest.length) {
        sum += function.halvings(
            problem.gate, load_float(problem.g, rest.batch, rest.begin + token, head, channel));
      }
      chunk_.decay_row(slice_, tile, row)[slot_order(column)] = sum;
    }
    __syncwarp();
  }

  // The pairs of tokens within one tile. Those that first meet in a block of `size` tokens are
  // split at its middle.
  __device__ void add_pairs(int tile, Tile& a, Tile& p, float (&query_squares)[2]) const {
    const Tile own = own_halvings(tile);
    if constexpr (kWithQueries) add_squares(query_squares, load(kQueryRow, tile));
#pragma unroll 1
    for (int size = 1; size <= kTile; size *= 2) {
      const auto middle = [&](int half) { return (own_row(half) | (size - 1)) - size / 2; };
      const Tile since = own - halvings(tile, middle);
      const Tile decay = Tile::from([&](int half, int slot) {
        return fast_exp2(own_row(half) > middle(half) ? -since(half, slot) : since(half, slot));
      });
      const auto keys = pack<bf16>(load(0, tile) * decay);
      const auto add = [&](Tile& sum, const PackedTile<bf16>& left) {
        Tile pairs{};
        mma(pairs, left, keys);
        sum = Tile::from([&](int half, int slot) {
          const int apart = own_row(half) ^ (lane() % 4 * 2 + slot_offset(slot));
          return sum(half, slot) + (size / 2 <= apart && apart < size ? pairs(half, slot) : 0.0F);
        });
      };
      add(a, keys);
      if constexpr (kWithQueries) add(p, pack<bf16>(load(kQueryRow, tile) * decay));
    }
  }

  // Adds the pairs across the two tiles, and writes K+, Q+ and K^.
  __device__ void finish(Tile& a, Tile& p) const {
    const auto last = [](int /*half*/) { return kTile - 1; };
    const Tile upper = own_halvings(0), upper_total = halvings(0, last);
    const Tile lower = own_halvings(1), lower_total = halvings(1, last);
    __syncwarp();  // K^ may overwrite the halvings.

    const auto decayed = [&](int first_row, int tile, const Tile& by) {
      return pack<bf16>(load(first_row, tile) *
                        Tile::from([&](int half, int slot) { return fast_exp2(-by(half, slot)); }));
    };
    const auto at_middle = decayed(0, 0, upper_total - upper);
    store_tile(decayed(0, 0, upper_total - upper + lower_total), k_hat(0));
    store_tile(decayed(0, 1, lower_total - lower), k_hat(1));
    const auto rewrite = [&](int first_row, Tile& corner) {
      mma(corner, decayed(first_row, 1, lower), at_middle);
      store_tile(decayed(first_row, 0, upper), address(first_row, 0));
      store_tile(decayed(first_row, 1, upper_total + lower), address(first_row, 1));
    };
    rewrite(0, a);
    if constexpr (kWithQueries) rewrite(kQueryRow, p);
  }

 private:
  [[nodiscard]] __device__ int lane() const { return static_cast<int>(lane_ % kWarpSize); }
  [[nodiscard]] __device__ int own_row(int half) const { return lane() / 4 + 8 * half; }

  [[nodiscard]] __device__ std::uint32_t address(int first_row, int tile) const {
    return shared_address(chunk_.keys_queries[slice_ / 4].at(
        first_row + tile * kTile + lane() % kTile, slice_ % 4 * kTile + lane() / kTile * 8));
  }
  [[nodiscard]] __device__ std::uint32_t k_hat(int tile) const {
    return shared_address(
        chunk_.k_hat().at(tile * kTile + lane() % kTile, slice_ * kTile + lane() / kTile * 8));
  }
  [[nodiscard]] __device__ Tile load(int first_row, int tile) const {
    return unpack(load_tile<T>(address(first_row, tile)));
  }

  // Those of row_of(half), for each of the lane's rows.
  [[nodiscard]] __device__ Tile halvings(int tile, auto row_of) const {
    const auto of = [&](int half) {
      return Columns::load(
          shared_address(chunk_.decay_row(slice_, tile, row_of(half)) + lane() % 4 * 4));
    };
    const Columns rows[2] = {of(0), of(1)};
    return Tile::from([&](int half, int slot) { return rows[half].x[slot]; });
  }
  [[nodiscard]] __device__ Tile own_halvings(int tile) const {
    return halvings(tile, [&](int half) { return own_row(half); });
  }

  Chunk& chunk_;
  unsigned slice_;
  std::uint32_t lane_ = threadIdx.x;
};

// By one warp, as prepare_slices.
template <typename T, bool kWithQueries, unsigned kCount, typename Chunk>
__device__ ChannelSums prepare_exactly(Chunk& chunk, unsigned first, const KdaProblem& problem,
                                       const Item& item, const TokenRange& rest) {
  ChannelSums sums;
#pragma unroll 1
  for (unsigned index = first; index < first + kCount; ++index) {
    const ExactSlice<T, kWithQueries, Chunk> slice(chunk, index);
    slice.load_halvings(problem, rest, item.head);
    slice.add_pairs(0, sums.a.upper, sums.p.upper, sums.query_squares[0]);
    slice.add_pairs(1, sums.a.lower, sums.p.lower, sums.query_squares[1]);
    slice.finish(sums.a.corner, sums.p.corner);
  }
  return sums;
}

}  // namespace merganser::delta
