#pragma once

#include "delta/kda/backward/token_tiles.cuh"
#include "delta/kda/record.cuh"
#include "device/math.cuh"
#include "device/mma.cuh"

// The gradients of one chunk, for a warp's 16 key channels.
namespace merganser::delta {

// A tile in shared memory, as a warp holds it.
struct KeptTile {
  uint4 lanes[kWarpSize];

  __device__ void store(const PackedTile<bf16>& tile) {
    lanes[lane_index()] = {tile.x[0], tile.x[1], tile.x[2], tile.x[3]};
  }
  [[nodiscard]] __device__ PackedTile<bf16> load() const {
    const uint4 bits = lanes[lane_index()];
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
  [[nodiscard]] __device__ float at(unsigned row, unsigned column) const {
    const auto* elements = reinterpret_cast<const bf16*>(&lanes[row % 8 * 4 + column % 8 / 2]);
    return elements[column / 8 * 4 + row / 8 * 2 + column % 2];
  }
};

// Tokens by 16 values.
struct ValueTiles {
  KeptTile grad_out[kTokenTiles], y[kTokenTiles], u[kTokenTiles];
};

// dO U^T and Y U^T below the diagonal: the gradients of P and A, but for their rows' weights. They
// are divided by `size`, so that they leave the whole range of exponents to the decays.
struct TokenGradients {
  enum Of : std::uint8_t { kQueries, kKeys };
  enum Place : std::uint8_t { kUpper, kCorner, kLower };

  KeptTile tiles[2][3];  // [Of][Place]
  KeptTile transposes[2][3];

  [[nodiscard]] __device__ float at(Of of, unsigned later, unsigned earlier) const {
    return tiles[of][later / kTile + earlier / kTile].at(later % kTile, earlier % kTile);
  }
};

// The first of a lane's two channels within its warp's 16. See keys_by_values.
__device__ inline int channel_in_warp() { return (tile_row(0) & 6) + tile_row(0) % 2 * 8; }

// The transpose of a recorded state, with its keys paired up as channel_in_warp says.
__device__ inline PackedTile<bf16> keys_by_values(const PackedTile<bf16>& tile) {
  PackedTile<bf16> paired;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    paired.x[i] = __byte_perm(tile.x[i % 2], tile.x[2 + i % 2], i < 2 ? 0x5410 : 0x7632);
  return transposed(paired);
}

// Three sums for each channel and token. They start as what comes through the states:
//
//   of_queries = dO S^T        of_keys = Y S^T        of_undone = U dS'^T
//
// and, with what comes from the chunk's own tokens, end as the gradients of Q+ (but for its
// weight), of K+ (likewise) and of K-.
class ChannelGradients {
 public:
  __device__ void add_states(const PackedTile<bf16>& state, const PackedTile<bf16>& state_gradient,
                             const ValueTiles& values) {
    const auto s = keys_by_values(state);
    const auto ds = keys_by_values(state_gradient);
    mma(state_products_, s, ds);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      mma(of_queries_.tiles[i], s, values.grad_out[i].load());
      mma(of_keys_.tiles[i], s, values.y[i].load());
      mma(of_undone_.tiles[i], ds, values.u[i].load());
    }
  }

  // Once the states are added: exp G, measured from the middle of each tile's range.
  __device__ TokenTiles find_decays(TokenTiles halvings) {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      Tile& tile = halvings.tiles[i / 2];
      const float middle = scan_row<false>(tile, i % 2) / 2;
      root_[i / 2][i % 2] = fast_exp2(-middle);
#pragma unroll
      for (int slot = 0; slot < 4; ++slot)
        tile(i % 2, slot) = fast_exp2(middle - tile(i % 2, slot));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float root = root_[0][half] * root_[1][half];
      through_gamma_[half] = diagonal(state_products_, half) * root * root;
    }
    return halvings;
  }

  // Adds the chunk's own tokens, and returns the gradient of the log decays.
  template <typename T>
  __device__ TokenTiles add_tokens(const TokenPairs<T>& q, const TokenPairs<T>& k,
                                   const TokenTiles& decay, PerToken output_weight,
                                   PerToken key_weight, const TokenGradients& tokens, float size) {
    Operands operands;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const auto weighted = [&](const TokenPairs<T>& x, PerToken weight) {
        const Columns by{{weight[4 * i], weight[4 * i + 1], weight[4 * i + 2], weight[4 * i + 3]}};
        return pack<bf16>(Tile::from([&](int half, int slot) { return x(half, 4 * i + slot); }) *
                          by * decay.tiles[i]);
      };
      operands.queries[i] = weighted(q, output_weight);
      operands.keys[i] = weighted(k, {-key_weight.own});
      operands.undone[i] = pack<bf16>(Tile::from([&](int half, int slot) {
        return k(half, 4 * i + slot) * fast_reciprocal(decay(half, 4 * i + slot));
      }));
    }
    const float unit = fast_reciprocal(size);
    add_earlier_tokens(of_queries_, operands, tokens.tiles[TokenGradients::kQueries], unit);
    add_earlier_tokens(of_keys_, operands, tokens.tiles[TokenGradients::kKeys], unit);
    const float2 at_end = add_later_tokens(operands, tokens, unit);
    return decay_gradient(operands, at_end, size);
  }

  // Takes the sums back through the decays.
  __device__ void finish(const TokenTiles& decay, float size) {
    TokenTiles::for_each([&](int half, int token) {
      of_queries_(half, token) = of_queries_(half, token) * decay(half, token) * size;
      of_keys_(half, token) = of_keys_(half, token) * decay(half, token) * size;
      of_undone_(half, token) =
          of_undone_(half, token) * fast_reciprocal(decay(half, token)) * size;
    });
  }

  // All of find_decays, add_tokens and finish, for channels that are reset. It goes through the
  // tokens one by one, and gives each pair its own decay, so it needs no floor and nothing cancels.
  template <typename T>
  __device__ TokenTiles add_tokens_exactly(const TokenPairs<T>& q, const TokenPairs<T>& k,
                                           TokenTiles halvings, PerToken output_weight,
                                           PerToken key_weight, const TokenGradients& tokens,
                                           float size) {
    TokenTiles grad_decay{};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total =
          scan_row<false>(halvings.tiles[1], h, scan_row<false>(halvings.tiles[0], h));
      float queries[kLaneTokens], keys[kLaneTokens];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        queries[i] = q(h, i) * output_weight[i];
        keys[i] = k(h, i) * -key_weight[i];
        of_queries_(h, i) *= fast_exp2(-halvings(h, i));
        of_keys_(h, i) *= fast_exp2(-halvings(h, i));
        of_undone_(h, i) *= fast_exp2(halvings(h, i) - total);
      }
      // What the state and the tokens before t leave in the next chunk's state.
      float passed_on = diagonal(state_products_, h) * fast_exp2(-total);
#pragma unroll 1
      for (int t = 0; t < kChunk; ++t) {
        const auto sum = [&](auto term) {
          float own = 0;
#pragma unroll
          for (int i = 0; i < kLaneTokens; ++i) own += term(i, lane_token(i));
          return quad_sum(own);
        };
        const auto of_t = [&](const auto& x) {
          return sum([&](int i, int token) { return token == t ? x(h, i) : 0.0F; });
        };
        // A gate decays all that crosses it, which is what the sums hold so far.
        const float crossing =
            passed_on + sum([&](int i, int token) {
              return token >= t ? queries[i] * of_queries_(h, i) + keys[i] * of_keys_(h, i) : 0.0F;
            });
        const float key = of_t(k), so_far = of_t(halvings);
        passed_on += key * of_t(of_undone_);
        const float read = sum([&](int i, int token) {
          if (token <= t) return 0.0F;
          const float decay = fast_exp2(so_far - halvings(h, i)) * size;
          const float by_query = tokens.at(TokenGradients::kQueries, token, t) * decay;
          const float by_key = tokens.at(TokenGradients::kKeys, token, t) * decay;
          of_queries_(h, i) += by_query * key;
          of_keys_(h, i) += by_key * key;
          return queries[i] * by_query + keys[i] * by_key;
        });
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          of_undone_(h, i) += lane_token(i) == t ? read : 0.0F;
          grad_decay(h, i) = lane_token(i) == t ? crossing : grad_decay(h, i);
        }
      }
    }
    return grad_decay;
  }

  // After `finish`. None has the diagonal of P, whose decays cancel.
  [[nodiscard]] __device__ const TokenTiles& of_queries() const { return of_queries_; }
  [[nodiscard]] __device__ const TokenTiles& of_keys() const { return of_keys_; }
  [[nodiscard]] __device__ const TokenTiles& of_undone() const { return of_undone_; }

 private:
  struct Operands {
    PackedTile<bf16> queries[kTokenTiles], keys[kTokenTiles], undone[kTokenTiles];
  };

  // One factor at a time, for the product of two may underflow where the result does not.
  [[nodiscard]] __device__ Tile by_root(const Tile& tile, int of_tile, float factor = 1) const {
    return Tile::from(
        [&](int half, int slot) { return tile(half, slot) * factor * root_[of_tile][half]; });
  }

  __device__ void add_earlier_tokens(TokenTiles& sums, const Operands& operands,
                                     const KeptTile (&matrix)[3], float unit) const {
    auto& [upper, lower] = sums.tiles;
    upper = by_root(upper, 0, unit);
    mma(upper, operands.undone[0], matrix[TokenGradients::kUpper].load());
    lower = by_root(lower, 0, unit);
    mma(lower, operands.undone[0], matrix[TokenGradients::kCorner].load());
    lower = by_root(by_root(lower, 0), 1);
    mma(lower, operands.undone[1], matrix[TokenGradients::kLower].load());
  }

  // Returns, for each of the lane's channels, its tokens' share of the gradient of the last G.
  __device__ float2 add_later_tokens(const Operands& operands, const TokenGradients& tokens,
                                     float unit) {
    const auto add = [&](Tile& sum, int tile, int place) {
      mma(sum, operands.queries[tile], tokens.transposes[TokenGradients::kQueries][place].load());
      mma(sum, operands.keys[tile], tokens.transposes[TokenGradients::kKeys][place].load());
    };
    auto& [upper, lower] = of_undone_.tiles;
    upper = by_root(upper, 1, unit);
    lower = by_root(lower, 1, unit);
    const Tile shares = by_root(by_root(upper, 1), 0) * unpack(operands.undone[0]) +
                        lower * unpack(operands.undone[1]);
    add(lower, 1, TokenGradients::kLower);
    add(upper, 1, TokenGradients::kCorner);
    upper = by_root(by_root(upper, 1), 0);
    add(upper, 0, TokenGradients::kUpper);
    const auto sum = [&](int half) {
      return shares(half, 0) + shares(half, 1) + shares(half, 2) + shares(half, 3);
    };
    return {sum(0), sum(1)};
  }

  // A pair of tokens adds to the gradient of the later G what it takes from that of the earlier.
  // Both sides use the same rounded operands, so that this cancels outside the pair.
  [[nodiscard]] __device__ TokenTiles decay_gradient(const Operands& operands, float2 at_end,
                                                     float size) const {
    TokenTiles sums;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      sums.tiles[i] = unpack(operands.queries[i]) * of_queries_.tiles[i] +
                      unpack(operands.keys[i]) * of_keys_.tiles[i] -
                      unpack(operands.undone[i]) * of_undone_.tiles[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float last = quad_sum(half == 0 ? at_end.x : at_end.y);
      scan_row<true>(sums.tiles[0], half, scan_row<true>(sums.tiles[1], half, last));
#pragma unroll
      for (int token = 0; token < kLaneTokens; ++token)
        sums(half, token) = sums(half, token) * size + through_gamma_[half];
    }
    return sums;
  }

  TokenTiles of_queries_{}, of_keys_{}, of_undone_{};
  Tile state_products_{};       // S dS'^T, of which the diagonal counts
  float root_[kTokenTiles][2];  // the decay over half of a tile's range: [tile][half]
  float through_gamma_[2];
};

}  // namespace merganser::delta
