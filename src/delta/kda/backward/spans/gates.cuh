#pragma once

#include "delta/kda/backward/spans/loader.cuh"
#include "delta/kda/gates.cuh"

// One warp activates a span's gates, and another finds their gradients. A lane has a token of each
// chunk.
namespace merganser::delta::spans {

struct TokenNumbers {
  static constexpr int kCount = kSpan / kChunk;

  __device__ static int token(int i) { return i * kChunk + lane_index(); }

  __device__ static TokenNumbers from(auto&& of_token) { return {{of_token(0), of_token(1)}}; }

  // Tokens past the end read as `fill`.
  template <int kRank>
  __device__ static TokenNumbers load(const View<kRank>& view, const Task& task, float fill) {
    const TokenRange& tokens = task.tokens;
    return from([&](int i) {
      return token(i) < tokens.length
                 ? load_float(view, tokens.batch, tokens.begin + token(i), task.head)
                 : fill;
    });
  }

  // They begin anew at each token that has a bit in `restarts`.
  [[nodiscard]] __device__ TokenNumbers running_sums(std::uint64_t restarts = 0) const {
    const auto reach = [&](int i) {
      const std::uint64_t earlier = (restarts | 1) << (kSpan - 1 - token(i));
      return __clzll(static_cast<long long>(earlier));
    };
    const float first = running_sum(x[0], reach(0));
    const float carried = __shfl_sync(kAllLanes, first, kWarpSize - 1);
    return {{first, running_sum(x[1], min(reach(1), lane_index())) +
                        (reach(1) > lane_index() ? carried : 0.0F)}};
  }

  [[nodiscard]] __device__ TokenNumbers reversed() const {
    return from([&](int i) { return __shfl_xor_sync(kAllLanes, x[1 - i], kWarpSize - 1); });
  }

  float x[kCount];
};

__device__ inline void gate_role(const KdaProblem& p, Shared& shared) {
  Lap lap;
  for_each_task(p, [&](int /*slot*/, int /*sequence*/, const Task& task) {
    if (task.tokens.length == 0) return;
    const auto gates = TokenNumbers::load(p.g, task, neutral_gate(p.gate));
    const auto betas = TokenNumbers::load(p.beta, task, 0);
    const GateFunction function(p, task.head, 0);
    const TokenNumbers halvings = TokenNumbers::from([&](int i) {
                                    return function.halvings(p.gate, gates.x[i]);
                                  }).running_sums();
    shared.values_spent.wait(lap.previous());
    lap = lap.next();
#pragma unroll
    for (int i = 0; i < TokenNumbers::kCount; ++i) {
      shared.halvings_so_far[slot_order(TokenNumbers::token(i))] = halvings.x[i];
      shared.raw_beta[TokenNumbers::token(i)] = betas.x[i];
    }
    shared.values_landed.signal();
  });
  shared.values_spent.wait(lap.previous());
  shared.values_landed.signal();
}

// A gate decays all that crosses it: what its own and later tokens read, what earlier ones leave in
// the state, and the state itself. Nothing crosses one of `resets`, so the sums stop there, where
// they would only cancel to within their rounding.
__device__ inline TokenNumbers log_decay_gradients(const Shared& shared, std::uint64_t resets) {
  const TokenNumbers later = TokenNumbers::from(
      [&](int i) { return shared.total(kSinceStart, kSpan - 1 - TokenNumbers::token(i)); });
  const TokenNumbers earlier = TokenNumbers::from([&](int i) {
    const int token = TokenNumbers::token(i);
    return token > 0 ? shared.total(kUntilEnd, token - 1) : 0;
  });
  float through_state = 0;
#pragma unroll
  for (const float part : shared.state_products) through_state += part;
  const TokenNumbers read = later.running_sums(__brevll(resets) << 1).reversed();
  const TokenNumbers left = earlier.running_sums();
  return TokenNumbers::from([&](int i) {
    const bool is_reset = (resets >> TokenNumbers::token(i) & 1) != 0;
    return is_reset ? 0.0F : read.x[i] + left.x[i] + through_state;
  });
}

__device__ inline void gate_gradient_role(const KdaBackwardProblem& p, float* gate_sums,
                                          Shared& shared) {
  Lap lap;
  for_each_task(p, [&](int slot, int /*sequence*/, const Task& task) {
    float of_a_log = 0, of_bias = 0;
    if (task.tokens.length > 0) {
      const auto gates = TokenNumbers::load(p.g, task, neutral_gate(p.gate));
      const GateFunction function(p, task.head, 0);
      const auto resets = [&](int i) -> std::uint64_t {
        return __ballot_sync(kAllLanes, function.halvings(p.gate, gates.x[i]) == kZeroHalvings);
      };
      const std::uint64_t all_resets = resets(0) | resets(1) << kChunk;
      shared.sums_posted.wait(lap);
      lap = lap.next();
      const TokenNumbers gradients = log_decay_gradients(shared, all_resets);
      shared.sums_read.signal();
#pragma unroll
      for (int i = 0; i < TokenNumbers::kCount; ++i) {
        const int token = TokenNumbers::token(i);
        if (token >= task.tokens.length) continue;
        GateSlopes slopes{};
        dispatch_gate(p.gate, [&](auto gate) { slopes = function.slopes<gate()>(gates.x[i], 0); });
        store_float(gradients.x[i] * slopes.of_gate, p.grad_g, task.tokens.batch,
                    task.tokens.begin + token, task.head);
        of_a_log += gradients.x[i] * slopes.of_a_log;
        of_bias += gradients.x[i] * slopes.of_gate;
      }
    }
    if (p.gate == Gate::log) return;
    float* row = gate_sums + (std::int64_t{slot} * p.heads + task.head) * 2 * kWarpSize;
    row[lane_index()] = of_a_log;
    row[kWarpSize + lane_index()] = of_bias;
  });
}

}  // namespace merganser::delta::spans
