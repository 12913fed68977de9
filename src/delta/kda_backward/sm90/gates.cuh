#pragma once

#include "delta/kda/gates.cuh"
#include "delta/kda_backward/sm90/producer.cuh"
#include "device/reduce.cuh"

// One warp activates the gates of a pair of chunks, and another finds their gradients. A lane has a
// token of each chunk.
namespace merganser::delta::kda_backward::sm90 {

struct PerToken {
  static constexpr int kCount = kChunkPair / kChunk;

  __device__ static int token(int i) { return i * kChunk + lane_index(); }

  __device__ static PerToken from(auto&& of_token) { return {{of_token(0), of_token(1)}}; }

  // Tokens past the end read as `fill`.
  template <int kRank>
  __device__ static PerToken load(const View<kRank>& view, const WorkTile& work, float fill) {
    const TokenRange& tokens = work.tokens;
    return from([&](int i) {
      return token(i) < tokens.length
                 ? load_float(view, tokens.batch, tokens.begin + token(i), work.head)
                 : fill;
    });
  }

  // The running sums begin anew at each token that has a bit in `restarts`.
  [[nodiscard]] __device__ PerToken cumsum(std::uint64_t restarts = 0) const {
    const auto reach = [&](int i) {
      const std::uint64_t earlier = (restarts | 1) << (kChunkPair - 1 - token(i));
      return __clzll(static_cast<long long>(earlier));
    };
    const float first = inclusive_scan(x[0], std::plus{}, reach(0));
    const float carried = __shfl_sync(kAllLanes, first, kWarpSize - 1);
    return {{first, inclusive_scan(x[1], std::plus{}, min(reach(1), lane_index())) +
                        (reach(1) > lane_index() ? carried : 0.0F)}};
  }

  [[nodiscard]] __device__ PerToken reversed() const {
    return from([&](int i) { return __shfl_xor_sync(kAllLanes, x[1 - i], kWarpSize - 1); });
  }

  float x[kCount];
};

__device__ inline void gate_role(const KdaProblem& p, Shared& shared) {
  Phase phase;
  for_each_work_tile(p, [&](int /*pair*/, int /*sequence*/, const WorkTile& work) {
    if (work.tokens.length == 0) return;
    const auto gates = PerToken::load(p.g, work, neutral_gate(p.gate));
    const auto betas = PerToken::load(p.beta, work, 0);
    const GateFunction function(p, work.head, 0);
    const PerToken neg_log2_cumsum =
        PerToken::from([&](int i) { return function.neg_log2_decay(p.gate, gates.x[i]); }).cumsum();
    shared.values.producer_acquire(phase);
    phase = phase.next();
#pragma unroll
    for (int i = 0; i < PerToken::kCount; ++i) {
      shared.neg_log2_cumsum[slot_order(PerToken::token(i))] = neg_log2_cumsum.x[i];
      shared.raw_beta[PerToken::token(i)] = betas.x[i];
    }
    shared.values.full.arrive();
  });
  shared.values.producer_acquire(phase);
  shared.values.full.arrive();
}

// A gate decays all that crosses it: what its own and later tokens read, what earlier ones leave in
// the state, and the state itself. Nothing crosses one of `resets`, so the sums stop there, where
// they would only cancel to within their rounding.
__device__ inline PerToken log_decay_gradients(const Shared& shared, std::uint64_t resets) {
  const PerToken later = PerToken::from(
      [&](int i) { return shared.total(kSinceStart, kChunkPair - 1 - PerToken::token(i)); });
  const PerToken earlier = PerToken::from([&](int i) {
    const int token = PerToken::token(i);
    return token > 0 ? shared.total(kUntilEnd, token - 1) : 0;
  });
  float through_state = 0;
#pragma unroll
  for (const float part : shared.state_products) through_state += part;
  const PerToken read = later.cumsum(__brevll(resets) << 1).reversed();
  const PerToken left = earlier.cumsum();
  return PerToken::from([&](int i) {
    const bool is_reset = (resets >> PerToken::token(i) & 1) != 0;
    return is_reset ? 0.0F : read.x[i] + left.x[i] + through_state;
  });
}

__device__ inline void gate_gradient_role(const KdaBackwardProblem& p, float* gate_partials,
                                          Shared& shared) {
  Phase phase;
  for_each_work_tile(p, [&](int pair, int /*sequence*/, const WorkTile& work) {
    float of_a_log = 0, of_bias = 0;
    if (work.tokens.length > 0) {
      const auto gates = PerToken::load(p.g, work, neutral_gate(p.gate));
      const GateFunction function(p, work.head, 0);
      const auto resets = [&](int i) -> std::uint64_t {
        return __ballot_sync(kAllLanes,
                             function.neg_log2_decay(p.gate, gates.x[i]) == kZeroDecayBits);
      };
      const std::uint64_t all_resets = resets(0) | resets(1) << kChunk;
      shared.sums_barriers.consumer_wait(phase);
      phase = phase.next();
      const PerToken gradients = log_decay_gradients(shared, all_resets);
      shared.sums_barriers.empty.arrive();
#pragma unroll
      for (int i = 0; i < PerToken::kCount; ++i) {
        const int token = PerToken::token(i);
        if (token >= work.tokens.length) continue;
        GateSlopes slopes{};
        dispatch_gate(p.gate, [&](auto gate) { slopes = function.slopes<gate()>(gates.x[i], 0); });
        store_float(gradients.x[i] * slopes.of_gate, p.grad_g, work.tokens.batch,
                    work.tokens.begin + token, work.head);
        of_a_log += gradients.x[i] * slopes.of_a_log;
        of_bias += gradients.x[i] * slopes.of_gate;
      }
    }
    if (p.gate == Gate::log) return;
    float* row = gate_partials + (std::int64_t{pair} * p.heads + work.head) * 2 * kWarpSize;
    row[lane_index()] = of_a_log;
    row[kWarpSize + lane_index()] = of_bias;
  });
}

}  // namespace merganser::delta::kda_backward::sm90
