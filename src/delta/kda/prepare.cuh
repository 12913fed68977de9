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

__device__ inline void add_squares(float (&sums)[2], const Tile& tile) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 4] += tile(i / 4, i % 4) * tile(i / 4, i % 4);
}

namespace detail {

// 16 tokens by 16 channels of the inputs.
template <typename T>
struct TileInputs {
  Tile decay;
  PackedTile<T> k;
  PackedTile<T> q;
};

// A lane's addresses in one slice. Stepping them takes a few instructions, where the compiler,
// short of registers, would spend forty on deriving them from the lane index again.
template <typename Chunk>
class SliceCursor {
 public:
  __device__ SliceCursor(Chunk& chunk, unsigned slice)
      : rows_(chunk.keys_queries[slice / 4].lane_address(0, slice % 4 * kTile)),
        decays_(Columns::lane_address(chunk.decay_row(slice, 0, tile_row(0)))),
        totals_(Columns::lane_address(chunk.edges[slice].totals[0])),
        k_hat_(chunk.k_hat().lane_address(0, slice * kTile)) {}

  // From `slice` to the next, or nowhere with `steps` 0.
  [[nodiscard]] __device__ SliceCursor moved(unsigned slice, unsigned steps) const {
    const unsigned next = slice + steps;
    SliceCursor to = *this;
    to.rows_ = (rows_ ^ (slice ^ next) % 4 * kTile * 2) +
               (next / 4 - slice / 4) * sizeof(Chunk::keys_queries[0]);
    to.decays_ += steps * sizeof(Chunk::decay[0]);
    to.totals_ += steps * sizeof(EdgeDecays);
    to.k_hat_ += steps * 2 * KHat::kColumnStep;
    for (std::uint32_t* address : {&to.rows_, &to.decays_, &to.totals_, &to.k_hat_}) pin(*address);
    return to;
  }

  [[nodiscard]] __device__ std::uint32_t keys(int tile) const {
    return rows_ + tile * kTile * kRowBytes;
  }
  [[nodiscard]] __device__ std::uint32_t queries(int tile) const {
    return keys(tile) + kQueryRow * kRowBytes;
  }
  [[nodiscard]] __device__ std::uint32_t k_hat(int tile) const {
    return k_hat_ + tile * 2 * KHat::kRowStep;
  }

  template <typename T, bool kWithQueries>
  [[nodiscard]] __device__ TileInputs<T> load(int tile) const {
    return {.decay = decay(tile),
            .k = load_tile<T>(keys(tile)),
            .q = kWithQueries ? load_tile<T>(queries(tile)) : PackedTile<T>{}};
  }

  // The decay at a tile's last token.
  [[nodiscard]] __device__ Columns total(int tile) const {
    return Columns::load(totals_ + tile * sizeof(EdgeDecays::totals[0]));
  }

 private:
  using KHat = Chunk::KHat;
  static constexpr int kRowBytes = 128;
  static constexpr int kDecayRowBytes = kTile * sizeof(float);

  [[nodiscard]] __device__ Tile decay(int tile) const {
    // Rows 8 apart have the same parity, so they lie a fixed distance apart.
    const std::uint32_t first = decays_ ^ tile * kDecayRowBytes;
    const Columns decays[2] = {Columns::load(first), Columns::load(first + 8 * 2 * kDecayRowBytes)};
    return Tile::from([&](int half, int slot) { return decays[half].x[slot]; });
  }

  std::uint32_t rows_, decays_, totals_, k_hat_;
};

__device__ inline Tile reciprocal(const Tile& tile) {
  return Tile::from([&](int half, int slot) { return fast_reciprocal(tile(half, slot)); });
}

// Entries above the diagonal may be infinite, so they are replaced rather than multiplied away.
__device__ inline Tile lower_triangle(const Tile& tile) {
  return Tile::from([&](int half, int slot) {
    if (half != slot / 2) return half == 1 ? tile(half, slot) : 0.0F;
    return tile_column(slot % 2) <= tile_row(0) ? tile(half, slot) : 0.0F;
  });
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
  ChannelSums sums;
  detail::SliceCursor next(chunk, first);
  auto upper = next.template load<T, kWithQueries>(0);
#pragma unroll 1
  for (unsigned slice = first; slice < first + kCount; ++slice) {
    const detail::SliceCursor at = next;
    const auto lower = at.template load<T, kWithQueries>(1);
    pin(upper.k);  // Or they are carried around the loop unpacked, in twice the registers.
    if constexpr (kWithQueries) pin(upper.q);

    // The upper tile. Headroom cancels between the two sides of each product.
    const Tile upper_undone = unpack(upper.k) * detail::reciprocal(upper.decay);
    const auto upper_right = pack<bf16>(upper_undone);
    const auto add_upper = [&](Triangle& sum, const Tile& raw, std::uint32_t address) {
      const auto left = pack<bf16>(raw * upper.decay);
      mma(sum.upper, left, upper_right);
      store_tile(left * kRemoveHeadroom, address);
    };
    add_upper(sums.a, unpack(upper.k), at.keys(0));
    const Columns upper_total = at.total(0);
    const Columns lower_total = at.total(1);
    if constexpr (kWithQueries) {
      add_squares(sums.query_squares[0], unpack(upper.q));
      add_upper(sums.p, unpack(upper.q), at.queries(0));
    }

    // Its keys, decayed to the middle of the chunk and then to the end.
    const Tile at_middle = upper_undone * upper_total;
    const auto corner_right = pack<bf16>(at_middle) * kRemoveHeadroom;
    __syncwarp();  // K^ may overwrite the decays that other lanes have read.
    store_tile(pack<bf16>(at_middle * (lower_total * kRemoveHeadroom)), at.k_hat(0));
    // This underflows only where the upper tile leaves less than 2^-22 of the state.
    const Columns from_start = upper_total * kRemoveHeadroom * kRemoveHeadroom;

    // After the last slice this loads the same one again: a branch would cost registers.
    next = at.moved(slice, slice + 1 < first + kCount ? 1 : 0);
    upper = next.template load<T, kWithQueries>(0);

    // The lower tile.
    const Tile lower_undone = unpack(lower.k) * detail::reciprocal(lower.decay);
    const auto lower_right = pack<bf16>(lower_undone);
    store_tile(pack<bf16>(lower_undone * lower_total), at.k_hat(1));
    const auto add_lower = [&](Triangle& sum, const Tile& raw, std::uint32_t address) {
      const Tile decayed = raw * lower.decay;
      const auto left = pack<bf16>(decayed);
      mma(sum.corner, left, corner_right);
      mma(sum.lower, left, lower_right);
      store_tile(pack<bf16>(decayed * from_start), address);
    };
    add_lower(sums.a, unpack(lower.k), at.keys(1));
    if constexpr (kWithQueries) {
      add_squares(sums.query_squares[1], unpack(lower.q));
      add_lower(sums.p, unpack(lower.q), at.queries(1));
    }
  }
  return sums;
}

// The four lanes of a tile row share four tokens, and each finishes the weights of one.
__device__ inline int own_token() { return lane_index() % 4 * 8 + tile_row(0); }

// Starts the load of beta for own_token, long before finish_chunk needs it.
__device__ inline std::uint32_t load_beta(const KdaProblem& problem, TokenRange rest, int head) {
  if (own_token() >= rest.length) return 0;
  return load_bits(problem.beta, rest.batch, rest.begin + own_token(), head);
}

// Rows past the end of a run have zero keys and values, so their beta does not matter.
__device__ inline float activate_beta(const KdaProblem& problem, std::uint32_t bits) {
  const float raw = bits_to_float(bits, problem.beta.dtype);
  return problem.beta_sigmoid ? sigmoid_base2(raw * kLog2E) : raw;
}

// Those of own_token.
struct TokenWeights {
  float value, key, output;

  __device__ void store(auto& chunk) const {
    const int place = slot_order(own_token());
    chunk.value_weight[place] = value;
    chunk.key_weight[place] = key;
    chunk.output_weight[place] = output;
  }
};

// By one warp, given the sums over all channels.
template <bool kWithQueries>
__device__ TokenWeights weigh_tokens(const KdaProblem& problem, const ChannelSums& sums,
                                     float beta) {
  float key_squares = 0;
  float query_squares = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Decays cancel on the diagonal of A, which leaves |k|^2.
    const float keys = diagonal(i < 2 ? sums.a.upper : sums.a.lower, i % 2);
    const float queries = kWithQueries ? quad_sum(sums.query_squares[i / 2][i % 2]) : 0.0F;
    if (lane_index() % 4 == i) {
      key_squares = keys;
      query_squares = queries;
    }
  }
  const auto inverse_norm = [&](float squares) {
    return problem.l2norm ? fast_rsqrt(squares + kL2NormEpsilon) : 1.0F;
  };
  const float value = beta * inverse_norm(key_squares);
  return {value, value * inverse_norm(key_squares), problem.scale * inverse_norm(query_squares)};
}

// By one warp: X and P.
template <bool kWithQueries, typename Chunk>
__device__ void write_token_matrices(Chunk& chunk, const ChannelSums& sums, TokenWeights weights) {
  // P waits, packed, until the inversion has finished with its memory.
  PackedTile<bf16> p[3];
  if constexpr (kWithQueries) {
    const Triangle scaled = detail::scale_rows(sums.p, weights.output);
    p[0] = pack<bf16>(detail::lower_triangle(scaled.upper));
    p[1] = pack<bf16>(scaled.corner);
    p[2] = pack<bf16>(detail::lower_triangle(scaled.lower));
#pragma unroll
    for (auto& tile : p) pin(tile);
  }

  invert_unit_triangle(detail::scale_rows(sums.a, weights.key),
                       *reinterpret_cast<InversionScratch*>(chunk.token_matrices),
                       chunk.x_transposed());

  if constexpr (kWithQueries) {
    store_tile(p[0], chunk.p().lane_address(0, 0));
    store_tile(PackedTile<bf16>{}, chunk.p().lane_address(0, kTile));
    store_tile(p[1], chunk.p().lane_address(kTile, 0));
    store_tile(p[2], chunk.p().lane_address(kTile, kTile));
  }
}

template <bool kWithQueries, typename Chunk>
__device__ void finish_chunk(Chunk& chunk, const KdaProblem& problem, const ChannelSums& sums,
                             std::uint32_t beta_bits) {
  const auto weights = weigh_tokens<kWithQueries>(problem, sums, activate_beta(problem, beta_bits));
  weights.store(chunk);
  write_token_matrices<kWithQueries>(chunk, sums, weights);
}

}  // namespace merganser::delta
