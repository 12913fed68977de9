#pragma once

#include "delta/kda/chunk_state.cuh"
#include "delta/kda_backward/sm80/token_fragments.cuh"
#include "device/math.cuh"
#include "device/reduce.cuh"
#include "device/sm80/mma.cuh"

// The gradients of one chunk, for a warp's 16 key channels.
namespace merganser::delta::kda_backward::sm80 {

// A tile in shared memory, as a warp holds it.
struct SmemFragment {
  uint4 lanes[kWarpSize];

  __device__ void store(const OperandFragment<bf16>& tile) {
    lanes[lane_index()] = {tile.x[0], tile.x[1], tile.x[2], tile.x[3]};
  }
  [[nodiscard]] __device__ OperandFragment<bf16> load() const {
    const uint4 bits = lanes[lane_index()];
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
  [[nodiscard]] __device__ float at(unsigned row, unsigned column) const {
    const auto* elements = reinterpret_cast<const bf16*>(&lanes[row % 8 * 4 + column % 8 / 2]);
    return elements[column / 8 * 4 + row / 8 * 2 + column % 2];
  }
};

// Tokens by 16 values.
struct ValueFragments {
  SmemFragment grad_out[kTokenTiles], y[kTokenTiles], u[kTokenTiles];
};

// dO U^T and Y U^T below the diagonal: the gradients of P and A, but for their row scales. They are
// divided by `size`, so that they leave the whole range of exponents to the decays.
struct IntraChunkGradients {
  enum Of : std::uint8_t { kQueries, kKeys };
  enum Place : std::uint8_t { kUpper, kCorner, kLower };

  SmemFragment fragments[2][3];  // [Of][Place]
  SmemFragment transposes[2][3];

  [[nodiscard]] __device__ float at(Of of, unsigned later, unsigned earlier) const {
    return fragments[of][later / kFragmentSize + earlier / kFragmentSize].at(
        later % kFragmentSize, earlier % kFragmentSize);
  }
};

// The first of a lane's two channels within its warp's 16. See keys_by_values.
__device__ inline int channel_in_warp() { return (fragment_row(0) & 6) + fragment_row(0) % 2 * 8; }

// The transpose of a saved state, with its keys paired up as channel_in_warp says.
__device__ inline OperandFragment<bf16> keys_by_values(const OperandFragment<bf16>& tile) {
  OperandFragment<bf16> paired;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    paired.x[i] = __byte_perm(tile.x[i % 2], tile.x[2 + i % 2], i < 2 ? 0x5410 : 0x7632);
  return transposed(paired);
}

// Three accumulators for each channel and token. They start as what comes through the states:
//
//   grad_q_plus = dO S^T        grad_k_plus = Y S^T        grad_k_minus = U dS'^T
//
// and, with what comes from the chunk's own tokens, end as the gradients of Q+ (but for its scale),
// of K+ (likewise) and of K-.
class ChannelGradients {
 public:
  __device__ void add_states(const OperandFragment<bf16>& state,
                             const OperandFragment<bf16>& state_gradient,
                             const ValueFragments& values) {
    const auto s = keys_by_values(state);
    const auto ds = keys_by_values(state_gradient);
    mma(state_products_, s, ds);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      mma(grad_q_plus_.fragments[i], s, values.grad_out[i].load());
      mma(grad_k_plus_.fragments[i], s, values.y[i].load());
      mma(grad_k_minus_.fragments[i], ds, values.u[i].load());
    }
  }

  // Once the states are added: exp G, measured from the middle of each tile's range.
  __device__ TokenFragments find_decays(TokenFragments neg_log2_decay) {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      AccFragment& tile = neg_log2_decay.fragments[i / 2];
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
    return neg_log2_decay;
  }

  // Adds the chunk's own tokens, and returns the gradient of the log decays.
  template <typename T>
  __device__ TokenFragments add_tokens(const TokenPairs<T>& q, const TokenPairs<T>& k,
                                       const TokenFragments& decay, PerToken output_scale,
                                       PerToken key_scale, const IntraChunkGradients& tokens,
                                       float size) {
    Operands operands;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const auto scaled = [&](const TokenPairs<T>& x, PerToken row_scale) {
        const Columns by{
            {row_scale[4 * i], row_scale[4 * i + 1], row_scale[4 * i + 2], row_scale[4 * i + 3]}};
        return pack<bf16>(
            AccFragment::from([&](int half, int slot) { return x(half, 4 * i + slot); }) * by *
            decay.fragments[i]);
      };
      operands.queries[i] = scaled(q, output_scale);
      operands.keys[i] = scaled(k, {-key_scale.own});
      operands.k_minus[i] = pack<bf16>(AccFragment::from([&](int half, int slot) {
        return k(half, 4 * i + slot) * fast_reciprocal(decay(half, 4 * i + slot));
      }));
    }
    const float unit = fast_reciprocal(size);
    add_earlier_tokens(grad_q_plus_, operands, tokens.fragments[IntraChunkGradients::kQueries],
                       unit);
    add_earlier_tokens(grad_k_plus_, operands, tokens.fragments[IntraChunkGradients::kKeys], unit);
    const float2 at_end = add_later_tokens(operands, tokens, unit);
    return decay_gradient(operands, at_end, size);
  }

  // Takes the accumulators back through the decays.
  __device__ void finish(const TokenFragments& decay, float size) {
    TokenFragments::for_each([&](int half, int token) {
      grad_q_plus_(half, token) = grad_q_plus_(half, token) * decay(half, token) * size;
      grad_k_plus_(half, token) = grad_k_plus_(half, token) * decay(half, token) * size;
      grad_k_minus_(half, token) =
          grad_k_minus_(half, token) * fast_reciprocal(decay(half, token)) * size;
    });
  }

  // All of find_decays, add_tokens and finish, for channels that are reset. It goes through the
  // tokens one by one, and gives each pair its own decay, so it needs no floor and nothing cancels.
  template <typename T>
  __device__ TokenFragments add_tokens_exactly(const TokenPairs<T>& q, const TokenPairs<T>& k,
                                               TokenFragments neg_log2_decay, PerToken output_scale,
                                               PerToken key_scale,
                                               const IntraChunkGradients& tokens, float size) {
    TokenFragments grad_decay{};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total = scan_row<false>(neg_log2_decay.fragments[1], h,
                                          scan_row<false>(neg_log2_decay.fragments[0], h));
      float queries[kLaneTokens], keys[kLaneTokens];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        queries[i] = q(h, i) * output_scale[i];
        keys[i] = k(h, i) * -key_scale[i];
        grad_q_plus_(h, i) *= fast_exp2(-neg_log2_decay(h, i));
        grad_k_plus_(h, i) *= fast_exp2(-neg_log2_decay(h, i));
        grad_k_minus_(h, i) *= fast_exp2(neg_log2_decay(h, i) - total);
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
        // A gate decays all that crosses it, which is what the accumulators hold so far.
        const float crossing =
            passed_on + sum([&](int i, int token) {
              return token >= t ? queries[i] * grad_q_plus_(h, i) + keys[i] * grad_k_plus_(h, i)
                                : 0.0F;
            });
        const float key = of_t(k), so_far = of_t(neg_log2_decay);
        passed_on += key * of_t(grad_k_minus_);
        const float read = sum([&](int i, int token) {
          if (token <= t) return 0.0F;
          const float decay = fast_exp2(so_far - neg_log2_decay(h, i)) * size;
          const float by_query = tokens.at(IntraChunkGradients::kQueries, token, t) * decay;
          const float by_key = tokens.at(IntraChunkGradients::kKeys, token, t) * decay;
          grad_q_plus_(h, i) += by_query * key;
          grad_k_plus_(h, i) += by_key * key;
          return queries[i] * by_query + keys[i] * by_key;
        });
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          grad_k_minus_(h, i) += lane_token(i) == t ? read : 0.0F;
          grad_decay(h, i) = lane_token(i) == t ? crossing : grad_decay(h, i);
        }
      }
    }
    return grad_decay;
  }

  // After `finish`. None has the diagonal of P, whose decays cancel.
  [[nodiscard]] __device__ const TokenFragments& grad_q_plus() const { return grad_q_plus_; }
  [[nodiscard]] __device__ const TokenFragments& grad_k_plus() const { return grad_k_plus_; }
  [[nodiscard]] __device__ const TokenFragments& grad_k_minus() const { return grad_k_minus_; }

 private:
  struct Operands {
    OperandFragment<bf16> queries[kTokenTiles], keys[kTokenTiles], k_minus[kTokenTiles];
  };

  // One factor at a time, for the product of two may underflow where the result does not.
  [[nodiscard]] __device__ AccFragment by_root(const AccFragment& tile, int of_tile,
                                               float factor = 1) const {
    return AccFragment::from(
        [&](int half, int slot) { return tile(half, slot) * factor * root_[of_tile][half]; });
  }

  __device__ void add_earlier_tokens(TokenFragments& acc, const Operands& operands,
                                     const SmemFragment (&matrix)[3], float unit) const {
    auto& [upper, lower] = acc.fragments;
    upper = by_root(upper, 0, unit);
    mma(upper, operands.k_minus[0], matrix[IntraChunkGradients::kUpper].load());
    lower = by_root(lower, 0, unit);
    mma(lower, operands.k_minus[0], matrix[IntraChunkGradients::kCorner].load());
    lower = by_root(by_root(lower, 0), 1);
    mma(lower, operands.k_minus[1], matrix[IntraChunkGradients::kLower].load());
  }

  // Returns, for each of the lane's channels, its tokens' share of the gradient of the last G.
  __device__ float2 add_later_tokens(const Operands& operands, const IntraChunkGradients& tokens,
                                     float unit) {
    const auto add = [&](AccFragment& target, int tile, int place) {
      mma(target, operands.queries[tile],
          tokens.transposes[IntraChunkGradients::kQueries][place].load());
      mma(target, operands.keys[tile], tokens.transposes[IntraChunkGradients::kKeys][place].load());
    };
    auto& [upper, lower] = grad_k_minus_.fragments;
    upper = by_root(upper, 1, unit);
    lower = by_root(lower, 1, unit);
    const AccFragment shares = by_root(by_root(upper, 1), 0) * unpack(operands.k_minus[0]) +
                               lower * unpack(operands.k_minus[1]);
    add(lower, 1, IntraChunkGradients::kLower);
    add(upper, 1, IntraChunkGradients::kCorner);
    upper = by_root(by_root(upper, 1), 0);
    add(upper, 0, IntraChunkGradients::kUpper);
    const auto sum = [&](int half) {
      return shares(half, 0) + shares(half, 1) + shares(half, 2) + shares(half, 3);
    };
    return {sum(0), sum(1)};
  }

  // A pair of tokens adds to the gradient of the later G what it takes from that of the earlier.
  // Both sides use the same rounded operands, so that this cancels outside the pair.
  [[nodiscard]] __device__ TokenFragments decay_gradient(const Operands& operands, float2 at_end,
                                                         float size) const {
    TokenFragments acc;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      acc.fragments[i] = unpack(operands.queries[i]) * grad_q_plus_.fragments[i] +
                         unpack(operands.keys[i]) * grad_k_plus_.fragments[i] -
                         unpack(operands.k_minus[i]) * grad_k_minus_.fragments[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float last = quad_sum(half == 0 ? at_end.x : at_end.y);
      scan_row<true>(acc.fragments[0], half, scan_row<true>(acc.fragments[1], half, last));
#pragma unroll
      for (int token = 0; token < kLaneTokens; ++token)
        acc(half, token) = acc(half, token) * size + through_gamma_[half];
    }
    return acc;
  }

  TokenFragments grad_q_plus_{}, grad_k_plus_{}, grad_k_minus_{};
  AccFragment state_products_{};  // S dS'^T, of which the diagonal counts
  float root_[kTokenTiles][2];    // the decay over half of a tile's range: [tile][half]
  float through_gamma_[2];
};

}  // namespace merganser::delta::kda_backward::sm80
