#pragma once

#include "delta/kda/backward/spans/memory.cuh"
#include "delta/kda/gates.cuh"

namespace merganser::delta::spans {

// A span's gates and their gradients, by one warp. A lane has a token of each chunk.
class SpanGates {
 public:
  // Only starts the loads.
  __device__ void load(const KdaProblem& p, const Task& task) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool exists = token(i) < task.tokens.length;
      const int row = task.tokens.begin + token(i);
      gates_[i] = exists ? load_bits(p.g, task.tokens.batch, row, task.head) : 0;
      betas_[i] = exists ? load_bits(p.beta, task.tokens.batch, row, task.head) : 0;
    }
  }

  __device__ void share(const KdaProblem& p, const Task& task, Shared& shared) const {
    const GateFunction function(p, task.head, 0);
    float sums[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const float own = head_halvings(function, p.gate, bits_to_float(gates_[i], p.g.dtype));
      sums[i] = token(i) < task.tokens.length ? own : 0;
    }
    accumulate(sums);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      shared.halvings[slot_order(token(i))] = sums[i];
      shared.raw_beta[token(i)] = bits_to_float(betas_[i], p.beta.dtype);
    }
  }

  // A gate decays all that crosses it: what its own and later tokens read, what earlier ones leave
  // in the state, and the state itself. `gate_sums` is the task's row.
  __device__ void store_gradients(const KdaBackwardProblem& p, const Task& task,
                                  const Shared& shared, float* gate_sums) const {
    float later[kChunks], earlier[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      later[i] = shared.total(kSinceStart, kSpan - 1 - token(i));
      earlier[i] = token(i) > 0 ? shared.total(kUntilEnd, token(i) - 1) : 0;
    }
    accumulate(later);
    accumulate(earlier);
    float through_state = 0;
#pragma unroll
    for (const float part : shared.state_products) through_state += part;
    through_state *= fast_exp2(-shared.halvings[kSpan - 1]);

    const GateFunction function(p, task.head, 0);
    float of_a_log = 0, of_bias = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const float gradient = __shfl_xor_sync(kAllLanes, later[kChunks - 1 - i], kWarpSize - 1) +
                             earlier[i] + through_state;
      GateSlopes slopes{};
      dispatch_gate(p.gate, [&](auto gate) {
        slopes = function.slopes<gate()>(bits_to_float(gates_[i], p.g.dtype), 0);
      });
      if (token(i) >= task.tokens.length) continue;
      store_float(gradient * slopes.of_gate, p.grad_g, task.tokens.batch,
                  task.tokens.begin + token(i), task.head);
      of_a_log += gradient * slopes.of_a_log;
      of_bias += gradient * slopes.of_gate;
    }
    if (p.gate != Gate::log) {
      gate_sums[lane_index()] = of_a_log;
      gate_sums[kWarpSize + lane_index()] = of_bias;
    }
    __syncwarp();
  }

 private:
  static constexpr int kChunks = kSpan / kChunk;

  __device__ static int token(int chunk) { return chunk * kChunk + lane_index(); }

  __device__ static void accumulate(float (&values)[kChunks]) {
    values[0] = running_sum(values[0]);
    values[1] = running_sum(values[1]) + __shfl_sync(kAllLanes, values[0], kWarpSize - 1);
  }

  std::uint32_t gates_[kChunks]{}, betas_[kChunks]{};
};

}  // namespace merganser::delta::spans
