#pragma once

#include <cstring>

#include "core/divisor.h"
#include "delta/kda/backward/beta.cuh"
#include "delta/kda/backward/chunk_shared.cuh"
#include "delta/kda/backward/problem.h"
#include "delta/kda/gates.cuh"
#include "device/global_memory.cuh"

// One chunk's gradients for one head, from the records of the two walks. A block's warps first
// share the values, and then each takes 16 key channels.
namespace merganser::delta {

// What the norms and beta make of a token; see chunk.cuh.
struct TokenNorms {
  float query_norm, key_norm;  // their inverses
  float beta;

  [[nodiscard]] __device__ PerToken value() const { return {beta * key_norm}; }
  [[nodiscard]] __device__ PerToken key() const { return {beta * key_norm * key_norm}; }
};

// What a block need not work out for itself.
struct GridLayout {
  Divisor key_heads;
  int group;
  int resident_blocks;
  bool allows_whole;
};

// With kWhole, the chunk has all of its tokens, keys and values, and WholePairOperand takes it.
template <typename T, int kWarps, bool kWhole>
class ChunkBlock {
 public:
  __device__ ChunkBlock(const KdaBackwardProblem& p, const BackwardWorkspace& workspace, int slot,
                        TokenRange tokens, int key_head, int head)
      : p_(p),
        workspace_(workspace),
        slot_(slot),
        tokens_(tokens),
        key_head_(key_head),
        head_(head),
        forwards_(p, workspace.forwards.schedule, slot, head, 0),
        backwards_(p, workspace.backwards.schedule, slot, head, 0) {}

  // Later heads of a group add to the gradients of q and k. With kWhole it has no registers for a
  // reset: it then returns false, and has added nothing.
  __device__ bool run(bool first_of_group, const GridLayout& layout) {
    // A warp stalls where it first uses a load, so they all start here or in share_values.
    const TokenPairs<T> raw_q = keys_operand<T>(p_.q, key_head_).load();
    const TokenPairs<T> raw_k = keys_operand<T>(p_.k, key_head_).load();
    const bool has_own = kWhole || PerToken::token() < tokens_.length;
    const std::uint32_t beta_bits =
        has_own ? load_bits(p_.beta, tokens_.batch, tokens_.begin + PerToken::token(), head_) : 0;
    const GateBits gate_bits = load_gates();
    prefetch_states();
    share_values();
    const float raw_beta = bits_to_float(beta_bits, p_.beta.dtype);
    const Parking<TokenTiles> gates(shared_.gates, raw_gates(gate_bits));
    const Parking<TokenPairs<T>> queries(shared_.queries, raw_q), keys(shared_.keys, raw_k);
    shared_.post(kQuerySquares,
                 PerToken::sum_rows([&](int h, int i) { return raw_q(h, i) * raw_q(h, i); }));
    shared_.post(kKeySquares,
                 PerToken::sum_rows([&](int h, int i) { return raw_k(h, i) * raw_k(h, i); }));
    StatesAhead ahead{};
#pragma unroll
    for (int i = 0; i < StatesAhead::kCount; ++i) load_states(ahead, i, i);
    __syncthreads();

    const float size = shared_.size();
    multiply_tokens(size);
    const TokenNorms weights{inverse_norm(kQuerySquares), inverse_norm(kKeySquares),
                             p_.beta_sigmoid ? sigmoid_base2(raw_beta * kLog2E) : raw_beta};
    const PerToken output_weight{p_.scale * weights.query_norm};
    const PerToken diagonal{shared_.total(kDiagonal) * output_weight.own};
    const float grad_value_weight = p_.beta_sigmoid ? 0 : shared_.total(kValueWeightGradient);
    store_value_gradient(weights.value());
    ChannelGradients channels;
    add_states(channels, ahead);
    const GateFunction function(p_, head_, channel());
    __syncthreads();
    if constexpr (kWhole) prefetch_successor(layout);

    TokenTiles floored = halvings(*gates, function);
    const float fastest = floored.largest();
    const bool has_reset = fastest > kResetHalvings, is_exact = has_reset && !kWhole;
    Parking<TokenTiles> decays(shared_.decays);
    TokenTiles grad_decay;
    if (is_exact) [[unlikely]] {
      grad_decay = channels.add_tokens_exactly(*queries, *keys, floored.at_most(kZeroHalvings),
                                               output_weight, weights.key(), shared_.tokens, size);
    } else {
      if (fastest > kHalvingsPerToken) floored = floored.at_most(kHalvingsPerToken);
      const TokenTiles decay = channels.find_decays(floored);
      decays.store(decay);
      grad_decay = channels.add_tokens(*queries, *keys, decay, output_weight, weights.key(),
                                       shared_.tokens, size);
      if (fastest > kHalvingsPerToken) undo_floor(grad_decay, halvings(*gates, function));
    }
    store_gate_gradients(grad_decay, *gates, function);
    if (!is_exact) channels.finish(*decays, size);
    const TokenPairs<T> q = *queries, k = *keys;
    shared_.post(kAlongKey, PerToken::sum_rows(
                                [&](int h, int i) { return k(h, i) * channels.of_keys()(h, i); }));
    TokenTiles grad_q, grad_k;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const float output = output_weight[i], key = weights.key()[i], own = diagonal[i];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        grad_q(h, i) = output * channels.of_queries()(h, i) + own * k(h, i);
        grad_k(h, i) = channels.of_undone()(h, i) - key * channels.of_keys()(h, i) + own * q(h, i);
      }
    }
    shared_.post(kAlongQuery,
                 PerToken::sum_rows([&](int h, int i) { return q(h, i) * grad_q(h, i); }));
    if (__syncthreads_or(has_reset && kWhole) != 0) return false;

    const float grad_key_weight = -shared_.total(kAlongKey);
    const float solved_product = shared_.solved_products[PerToken::token()];
    const float along_key = solved_product + grad_key_weight * weights.key().own;
    store_through_norm(p_.grad_q, grad_q, *queries, shared_.total(kAlongQuery), weights.query_norm,
                       first_of_group);
    store_through_norm(p_.grad_k, grad_k, *keys, along_key, weights.key_norm, first_of_group);
    if (warp_ == 0 && has_own) {
      const int token = tokens_.begin + PerToken::token();
      store_float(beta_gradient(
                      p_, raw_beta, solved_product,
                      weights.key_norm * (grad_value_weight + grad_key_weight * weights.key_norm)),
                  p_.grad_beta, tokens_.batch, token, head_);
      if (p_.rule == Rule::gated_delta)
        store_float(shared_.total(kHeadGateGradient), p_.grad_g, tokens_.batch, token, head_);
    }
    return true;
  }

 private:
  template <typename Value>
  using Parking = ChunkShared<T, kWarps>::template Parking<Value>;

  [[nodiscard]] __device__ Record forwards(int value_tile) const {
    return forwards_.after<kWarps>(value_tile);
  }
  [[nodiscard]] __device__ Record backwards(int value_tile) const {
    return backwards_.after<kWarps>(value_tile);
  }
  [[nodiscard]] __device__ int channel() const { return warp_ * kTile + channel_in_warp(); }

  [[nodiscard]] __device__ int value_tiles() const {
    return kWhole ? kWarps : delta::value_tiles(p_);
  }

  // Calls visit(tile) for this warp's tiles of values.
  __device__ void for_own_values(auto visit) const {
    if constexpr (kWhole) {
      visit(warp_);
    } else {
      for (int tile = warp_; tile < value_tiles(); tile += kWarps) visit(tile);
    }
  }

  template <typename U>
  using Operand = std::conditional_t<kWhole, WholePairOperand<U>, PairOperand<U>>;
  template <typename U>
  [[nodiscard]] __device__ Operand<U> keys_operand(const View<4>& view, int head) const {
    return {view, tokens_, head, channel(), p_.key_size};
  }
  [[nodiscard]] __device__ Operand<T> values_operand(const View<4>& view, int tile) const {
    return {view, tokens_, head_, tile * kTile + value_in_warp(0), p_.value_size};
  }

  [[nodiscard]] __device__ float inverse_norm(TokenSum squares) const {
    return p_.l2norm ? fast_rsqrt(shared_.total(squares) + kL2NormEpsilon) : 1.0F;
  }

  __device__ void prefetch_states() const {
    for_own_values([&](int tile) {
      forwards(tile).template prefetch_state<kWarps>();
      backwards(tile).template prefetch_state<kWarps>();
    });
  }

  // What the block that takes this one's place will wait for first. Its states would crowd L2.
  __device__ void prefetch_successor(const GridLayout& layout) const {
    const unsigned block = blockIdx.x + layout.resident_blocks;
    if (block >= gridDim.x) return;
    const auto slot = static_cast<int>(layout.key_heads.quotient(block));
    const int key_head = static_cast<int>(block) - slot * p_.key_heads;
    const int head = key_head * layout.group;
    Record(p_, workspace_.forwards.schedule, slot, head, warp_).prefetch_solved();
    Record(p_, workspace_.backwards.schedule, slot, head, warp_).prefetch_solved();

    // A warp for each operand, and a lane for each token.
    const auto rows = [&](const View<4>& view, int of_head) {
      constexpr int kSectorBytes = 32;
      const TokenRange tokens = contents_of_slot(p_, slot).tokens;
      const int bytes = size_of(view.dtype);
      const char* row = static_cast<const char*>(view.data) +
                        view.offset(tokens.batch, tokens.begin + lane_index(), of_head) * bytes;
      for (int i = 0; i < kWarps * kTile * bytes; i += kSectorBytes)
        prefetch_to_l2(row + i, lane_index() < tokens.length);
    };
    if (warp_ < 2) {
      rows(warp_ == 0 ? p_.q : p_.k, key_head);
    } else if (warp_ < 5 && (warp_ != 2 || !p_.beta_sigmoid)) {
      rows(warp_ == 2 ? p_.v : (warp_ == 3 ? p_.g : p_.grad_out), head);
    }
  }

  // The records' states, a few tiles ahead of their use.
  struct StatesAhead {
    static constexpr int kCount = 4;
    PackedTile<bf16> states[kCount], gradients[kCount];
  };

  __device__ void load_states(StatesAhead& ahead, int place, int value_tile) const {
    if (value_tile >= value_tiles()) return;
    ahead.states[place] = forwards(value_tile).state(warp_);
    ahead.gradients[place] = backwards(value_tile).state(warp_);
  }

  __device__ void add_states(ChannelGradients& channels, StatesAhead& ahead) const {
#pragma unroll kWhole ? 2 : 1
    for (int first = 0; first < value_tiles(); first += StatesAhead::kCount) {
#pragma unroll
      for (int i = 0; i < StatesAhead::kCount; ++i) {
        if (first + i >= value_tiles()) break;
        channels.add_states(ahead.states[i], ahead.gradients[i], shared_.values[first + i]);
        load_states(ahead, i, first + i + StatesAhead::kCount);
      }
    }
  }

  // Puts dO, Y and U into shared memory, and posts the sums that need nothing else.
  __device__ void share_values() const {
    PerToken grad_value_weight{}, diagonal{};
    float largest_gradient = 0, largest_u = 0;
    for_own_values([&](int tile) {
      TokenTiles y, u;
      const PackedTile<bf16> solved[2][2] = {{backwards(tile).solved(0), backwards(tile).solved(1)},
                                             {forwards(tile).solved(0), forwards(tile).solved(1)}};
      const TokenPairs<T> v = p_.beta_sigmoid ? TokenPairs<T>{} : values_operand(p_.v, tile).load();
      const TokenTiles grad_out = TokenTiles::from(values_operand(p_.grad_out, tile).load());
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        ValueTiles& kept = shared_.values[tile];
        kept.grad_out[i].store(transposed(pack<bf16>(grad_out.tiles[i])));
        kept.y[i].store(transposed(solved[0][i]));
        kept.u[i].store(transposed(solved[1][i]));
        y.tiles[i] = unpack(solved[0][i]);
        u.tiles[i] = unpack(solved[1][i]);
      }
      if (!p_.beta_sigmoid)
        grad_value_weight.own +=
            PerToken::sum_rows([&](int h, int i) { return y(h, i) * v(h, i); }).own;
      diagonal.own +=
          PerToken::sum_rows([&](int h, int i) { return grad_out(h, i) * u(h, i); }).own;
      TokenTiles::for_each([&](int h, int i) {
        largest_gradient = fmaxf(largest_gradient, fmaxf(fabsf(grad_out(h, i)), fabsf(y(h, i))));
        largest_u = fmaxf(largest_u, fabsf(u(h, i)));
      });
    });
    shared_.post(kValueWeightGradient, grad_value_weight);
    shared_.post(kDiagonal, diagonal);
    // Floats that are not negative order as their bits do.
    const auto post_largest = [&](int i, float own) {
      const std::uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(own));
      if (lane_index() == 0) shared_.largest[i][warp_] = bits;
    };
    post_largest(0, largest_gradient);
    post_largest(1, largest_u);
  }

  // A warp for each tile of the two triangles.
  __device__ void multiply_tokens(float size) const {
    for (int task = warp_; task < 6; task += kWarps) {
      const int of = task / 3;
      const int place = task % 3;
      const int row = place == TokenGradients::kUpper ? 0 : 1;
      const int column = place == TokenGradients::kLower ? 1 : 0;
      Tile sum{};
#pragma unroll 4
      for (int i = 0; i < value_tiles(); ++i) {
        const ValueTiles& values = shared_.values[i];
        const KeptTile* left = of == TokenGradients::kQueries ? values.grad_out : values.y;
        mma(sum, left[row].load(), values.u[column].load());
      }
      if (of == TokenGradients::kKeys && row == column) {
        const float own[2] = {diagonal(sum, 0), diagonal(sum, 1)};
        if (const int h = lane_index() % 4; h < 2)
          shared_.solved_products[row * kTile + tile_row(h)] = h == 0 ? own[0] : own[1];
      }
      const auto below = pack<bf16>(Tile::from([&](int half, int slot) {
        return row != column || tile_column(slot) < tile_row(half)
                   ? sum(half, slot) * fast_reciprocal(size)
                   : 0.0F;
      }));
      shared_.tokens.tiles[of][place].store(below);
      shared_.tokens.transposes[of][place].store(transposed(below));
    }
  }

  __device__ void store_value_gradient(PerToken value_weight) const {
    for_own_values([&](int tile) {
      const TokenTiles y{{unpack(backwards(tile).solved(0)), unpack(backwards(tile).solved(1))}};
      values_operand(p_.grad_v, tile).store(TokenTiles::from([&](int h, int i) {
        return y(h, i) * value_weight[i];
      }));
    });
  }

  // The pairs as they were loaded. One of a 16-bit dtype is in `x`.
  using GateBits = TokenPairs<float>;

  // Tokens and channels past the ends have no decay.
  [[nodiscard]] __device__ GateBits load_gates() const {
    GateBits bits{};
    dispatch_float(p_.g.dtype, [&]<typename G>(std::type_identity<G>) {
      const TokenPairs<G> loaded = keys_operand<G>(p_.g, head_).load(neutral_gate(p_.gate));
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i)
        std::memcpy(&bits.pairs[i], &loaded.pairs[i], sizeof(Pair<G>));
    });
    return bits;
  }

  [[nodiscard]] __device__ TokenTiles raw_gates(const GateBits& bits) const {
    TokenTiles gates;
    dispatch_float(p_.g.dtype, [&]<typename G>(std::type_identity<G>) {
      gates = TokenTiles::from([&](int h, int i) {
        Pair<G> pair;
        std::memcpy(&pair, &bits.pairs[i], sizeof(pair));
        const float2 both = unpack<G>(pair);
        return h == 0 ? both.x : both.y;
      });
    });
    return gates;
  }

  [[nodiscard]] __device__ TokenTiles halvings(TokenTiles gates,
                                               const GateFunction& function) const {
    dispatch_gate(p_.gate, [&](auto gate) {
      gates = TokenTiles::from([&](int h, int i) {
        return function.rate() * function.activate<gate()>(gates(h, i), h);
      });
    });
    return gates;
  }

  // All that crosses a gate is linear in its decay, and so is the gradient of its log decay.
  __device__ static void undo_floor(TokenTiles& grad, const TokenTiles& halvings) {
    TokenTiles::for_each([&](int h, int i) {
      grad(h, i) *= fast_exp2(fminf(kHalvingsPerToken - halvings(h, i), 0));
    });
  }

  __device__ void store_gate_gradients(TokenTiles grad, const TokenTiles& gates,
                                       const GateFunction& function) const {
    float of_a_log[2]{}, of_bias[2]{};
    dispatch_gate(p_.gate, [&](auto gate) {
      TokenTiles::for_each([&](int h, int i) {
        const GateSlopes slopes = function.slopes<gate()>(gates(h, i), h);
        const bool exists = kWhole || (has_token(i, tokens_.length) && channel() + h < p_.key_size);
        of_a_log[h] += exists ? grad(h, i) * slopes.of_a_log : 0;
        grad(h, i) = exists ? grad(h, i) * slopes.of_gate : 0;
        of_bias[h] += grad(h, i);
      });
    });
    if (p_.rule == Rule::gated_delta) {
      shared_.post(kHeadGateGradient, PerToken::sum_rows(grad));
    } else {
      dispatch_float(p_.grad_g.dtype, [&]<typename G>(std::type_identity<G>) {
        keys_operand<G>(p_.grad_g, head_).store(grad);
      });
    }
    if (p_.gate == Gate::log) return;
    const float2 sums[2] = {{quad_sum(of_a_log[0]), quad_sum(of_a_log[1])},
                            {quad_sum(of_bias[0]), quad_sum(of_bias[1])}};
    float* row =
        workspace_.gate_sums + (std::int64_t{slot_} * p_.heads + head_) * 2 * kWarps * kTile;
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      *reinterpret_cast<float2*>(row + i * kWarps * kTile + channel()) = sums[i];
  }

  // `along` is the gradient of the row's inverse norm, times that norm.
  __device__ void store_through_norm(const View<4>& view, TokenTiles grad, const TokenPairs<T>& x,
                                     float along, float inverse_norm, bool first_of_group) const {
    const PerToken factor{p_.l2norm ? along * inverse_norm * inverse_norm : 0};
    grad = TokenTiles::from([&](int h, int i) { return grad(h, i) - factor[i] * x(h, i); });
    const Operand<T> operand = keys_operand<T>(view, key_head_);
    if (!first_of_group) {
      const TokenPairs<T> before = operand.load();
      grad = TokenTiles::from([&](int h, int i) { return grad(h, i) + before(h, i); });
    }
    operand.store(grad);
  }

  const KdaBackwardProblem& p_;
  const BackwardWorkspace& workspace_;
  ChunkShared<T, kWarps>& shared_ = shared_storage<ChunkShared<T, kWarps>>();
  int warp_ = warp_index();
  int slot_;
  TokenRange tokens_;
  int key_head_;
  int head_;
  Record forwards_, backwards_;
};

}  // namespace merganser::delta
