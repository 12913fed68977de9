#pragma once

#include "delta/kda/chunk.cuh"
#include "delta/kda/invert.cuh"
#include "device/math.cuh"
#include "device/mma.cuh"

// Everything in a chunk that does not depend on the state. A chunk's tokens form an upper and a
// lower tile of 16, each with decays measured from its own start.
namespace merganser::delta {

// Sums over channels, which a warp gathers slice by slice.
struct ChannelSums {
  Triangle a{};
  Triangle p{};
  float query_squares[2][2]{};  // [tile][half], still spread over the lanes of a row
};

#ifndef UNROLL
#define UNROLL 1
#endif
constexpr int kUnroll = UNROLL;
namespace detail {

// 16 tokens by 16 channels of the inputs.
template <typename T>
struct TileInputs {
  Tile decay;
  Columns total;  // the last token's decay
  PackedTile<T> k;
  PackedTile<T> q;
};

template <typename T, bool kWithQueries, typename Chunk>
__device__ TileInputs<T> load_inputs(Chunk& chunk, unsigned slice, unsigned tile) {
  // Rows 8 apart have the same parity, so they lie a fixed distance apart.
  const float* first = chunk.decay_row(slice, tile, tile_row(0));
  const Columns decays[2] = {Columns::load(first), Columns::load(first + 8 * 2 * kTile)};
  auto& rows = chunk.keys_queries[slice / 4];
  const unsigned row = tile * kTile;
  const unsigned column = slice % 4 * kTile;
  return {.decay = Tile::from([&](int half, int slot) { return decays[half].x[slot]; }),
          .total = Columns::load(chunk.decay_row(slice, tile, kTile - 1)),
          .k = load_tile<T>(rows, row, column),
          .q = kWithQueries ? load_tile<T>(rows, Chunk::kQueryRow + row, column) : PackedTile<T>{}};
}

__device__ inline Tile reciprocal(const Tile& tile) {
  return Tile::from([&](int half, int slot) { return fast_reciprocal(tile(half, slot)); });
}

__device__ inline void add_squares(float (&sums)[2], const Tile& tile) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 4] += tile(i / 4, i % 4) * tile(i / 4, i % 4);
}

// Entries above the diagonal may be infinite, so they are replaced rather than multiplied away.
__device__ inline Tile lower_triangle(const Tile& tile) {
  return Tile::from([&](int half, int slot) {
    if (half != slot / 2) return half == 1 ? tile(half, slot) : 0.0F;
    return tile_column(slot % 2) <= tile_row(0) ? tile(half, slot) : 0.0F;
  });
}

// The diagonal entry in this lane's row.
__device__ inline float diagonal(const Tile& tile, int half) {
  const int row = tile_row(0);
  const float candidate = row % 2 == 0 ? tile(half, 2 * half) : tile(half, 2 * half + 1);
  return __shfl_sync(kAllLanes, candidate, row / 2, 4);
}

// Each lane gives the factor of its own_token.
__device__ inline Triangle scale_rows(const Triangle& matrix, float own_factor) {
  float factors[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) factors[i] = __shfl_sync(kAllLanes, own_factor, i, 4);
  const auto scaled = [](const Tile& tile, const float* factor) {
    return Tile::from([&](int half, int slot) { return tile(half, slot) * factor[half]; });
  };
  return {.upper = scaled(matrix.upper, factors),
          .corner = scaled(matrix.corner, factors + 2),
          .lower = scaled(matrix.lower, factors + 2)};
}

}  // namespace detail

// By one warp: rewrites kCount slices as K+, Q+ and K^, and returns their share of the sums.
// The compiler cannot move a load above a store here, so each tile is loaded a tile early.
template <typename T, bool kWithQueries, unsigned kCount, typename Chunk>
__device__ ChannelSums prepare_slices(Chunk& chunk, unsigned first) {
  constexpr int kQuery = Chunk::kQueryRow;
  ChannelSums sums;
  auto upper = detail::load_inputs<T, kWithQueries>(chunk, first, 0);
#pragma unroll kUnroll
  for (unsigned slice = first; slice < first + kCount; ++slice) {
    auto& rows = chunk.keys_queries[slice / 4];
    const int column = slice % 4 * kTile;
    const auto lower = detail::load_inputs<T, kWithQueries>(chunk, slice, 1);
    __syncwarp();  // K^ may overwrite the decays that other lanes have just read.

    pin(upper.k);
    if constexpr (kWithQueries) pin(upper.q);

    // The upper tile. Headroom cancels between the two sides of each product.
    const Tile upper_undone = unpack(upper.k) * detail::reciprocal(upper.decay);
    const auto upper_right = pack<bf16>(upper_undone);
    const auto add_upper = [&](Triangle& sum, const Tile& raw, int row) {
      const auto left = pack<bf16>(raw * upper.decay);
      mma(sum.upper, left, upper_right);
      store_tile(left * kRemoveHeadroom, rows, row, column);
    };
    add_upper(sums.a, unpack(upper.k), 0);
    if constexpr (kWithQueries) {
      detail::add_squares(sums.query_squares[0], unpack(upper.q));
      add_upper(sums.p, unpack(upper.q), kQuery);
    }

    // Its keys, decayed to the middle of the chunk and then to the end.
    const Tile at_middle = upper_undone * upper.total;
    const auto corner_right = pack<bf16>(at_middle) * kRemoveHeadroom;
    store_tile(pack<bf16>(at_middle * (lower.total * kRemoveHeadroom)), chunk.k_hat(), 0,
               slice * kTile);
    // This underflows only where the upper tile leaves less than 2^-22 of the state.
    const Columns from_start = upper.total * kRemoveHeadroom * kRemoveHeadroom;
    upper = detail::load_inputs<T, kWithQueries>(chunk, min(slice + 1, first + kCount - 1), 0);

    // The lower tile.
    const Tile lower_undone = unpack(lower.k) * detail::reciprocal(lower.decay);
    const auto lower_right = pack<bf16>(lower_undone);
    store_tile(pack<bf16>(lower_undone * lower.total), chunk.k_hat(), kTile, slice * kTile);
    const auto add_lower = [&](Triangle& sum, const Tile& raw, int row) {
      const Tile decayed = raw * lower.decay;
      const auto left = pack<bf16>(decayed);
      mma(sum.corner, left, corner_right);
      mma(sum.lower, left, lower_right);
      store_tile(pack<bf16>(decayed * from_start), rows, row, column);
    };
    add_lower(sums.a, unpack(lower.k), kTile);
    if constexpr (kWithQueries) {
      detail::add_squares(sums.query_squares[1], unpack(lower.q));
      add_lower(sums.p, unpack(lower.q), kQuery + kTile);
    }
  }
  return sums;
}

// The four lanes of a tile row share four tokens, and each finishes the weights of one.
__device__ inline int own_token() { return lane_index() % 4 * 8 + tile_row(0); }

// Starts the load of beta for own_token, long before finish_chunk needs it.
__device__ inline std::uint32_t load_beta(const KdaProblem& problem, const Item& item, int step) {
  if (own_token() >= item.tokens_at(step)) return 0;
  return load_bits(problem.beta, item.run.tokens.batch, item.first_token(step) + own_token(),
                   item.head);
}

// By one warp, given the sums over all channels: writes the per-token weights, X and P.
// Rows past the end of a run have zero keys and values, so their beta does not matter.
template <bool kWithQueries, typename Chunk>
__device__ void finish_chunk(Chunk& chunk, const KdaProblem& problem, const ChannelSums& sums,
                             std::uint32_t beta_bits) {
  float key_squares = 0;
  float query_squares = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Decays cancel on the diagonal of A, which leaves |k|^2.
    const float keys = detail::diagonal(i < 2 ? sums.a.upper : sums.a.lower, i % 2);
    const float queries = kWithQueries ? quad_sum(sums.query_squares[i / 2][i % 2]) : 0.0F;
    if (lane_index() % 4 == i) {
      key_squares = keys;
      query_squares = queries;
    }
  }
  const auto inverse_norm = [&](float squares) {
    return problem.l2norm ? fast_rsqrt(squares + kL2NormEpsilon) : 1.0F;
  };
  const float raw_beta = bits_to_float(beta_bits, problem.beta.dtype);
  const float beta = problem.beta_sigmoid ? sigmoid_base2(raw_beta * kLog2E) : raw_beta;
  const float value_weight = beta * inverse_norm(key_squares);
  const float key_weight = value_weight * inverse_norm(key_squares);
  const int place = slot_order(own_token());
  chunk.value_weight[place] = value_weight;
  chunk.key_weight[place] = key_weight;
  const float output_weight = problem.scale * inverse_norm(query_squares);
  chunk.output_weight[place] = output_weight;

  invert_unit_triangle(detail::scale_rows(sums.a, key_weight),
                       *reinterpret_cast<InversionScratch*>(chunk.token_matrices),
                       chunk.x_transposed());

  if constexpr (kWithQueries) {
    const Triangle p = detail::scale_rows(sums.p, output_weight);
    store_tile(pack<bf16>(detail::lower_triangle(p.upper)), chunk.p(), 0, 0);
    store_tile(PackedTile<bf16>{}, chunk.p(), 0, kTile);
    store_tile(pack<bf16>(p.corner), chunk.p(), kTile, 0);
    store_tile(pack<bf16>(detail::lower_triangle(p.lower)), chunk.p(), kTile, kTile);
  }
}

}  // namespace merganser::delta
