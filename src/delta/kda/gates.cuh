#pragma once

#include <cfloat>
#include <cmath>

#include "delta/kda/chunk.cuh"
#include "device/math.cuh"

// Turns raw gates into a chunk's decays. A warp takes 32 channels. A lane takes two neighbouring
// channels over one tile of tokens, so the running sum is a plain float32 addition.
namespace merganser::delta {

inline constexpr int kGateChannelsPerWarp = 32;

// Calls visit(std::integral_constant<Gate, gate>{}).
template <typename Visit>
__device__ void dispatch_gate(Gate gate, Visit&& visit) {
  switch (gate) {
    case Gate::log: return visit(std::integral_constant<Gate, Gate::log>{});
    case Gate::softplus: return visit(std::integral_constant<Gate, Gate::softplus>{});
    default: return visit(std::integral_constant<Gate, Gate::bounded>{});
  }
}

// The raw gate that means no decay, for rows past the end of a run.
__device__ constexpr float neutral_gate(Gate gate) { return gate == Gate::log ? 0.0F : -INFINITY; }

// The derivatives of a log decay.
struct GateSlopes {
  float of_gate;
  float of_a_log;
};

// The gate of two neighbouring channels, whose `half` is 0 or 1. Every gate is
// rate x f(slope x g + shift) halvings, for an f that is never negative.
class GateFunction {
 public:
  __device__ GateFunction(const KdaProblem& problem, int head, int channel) {
    const auto bias = [&](int i) {
      return problem.dt_bias ? load_float(problem.dt_bias, head, min(i, problem.key_size - 1))
                             : 0.0F;
    };
    // Never quite zero, or the neutral gate would become a NaN.
    const float a = problem.a_log ? expf(load_float(problem.a_log, head)) + FLT_MIN : 1.0F;
    const bool bounded = problem.gate == Gate::bounded;
    slope_ = bounded ? a * kLog2E : kLog2E;
    shifts_[0] = slope_ * bias(channel);
    shifts_[1] = slope_ * bias(channel + 1);
    rate_ =
        problem.gate == Gate::softplus ? a : kLog2E * (bounded ? fabsf(problem.lower_bound) : 1.0F);
    ceiling_ = kMaxHalvings * fast_reciprocal(rate_);
  }

  [[nodiscard]] __device__ float rate() const { return rate_; }

  // f, held to kMaxHalvings.
  template <Gate kGate>
  [[nodiscard]] __device__ float activate(float g, int half) const {
    const float x = slope_ * g + shifts_[half];
    if constexpr (kGate == Gate::bounded) return min_keeping_nan(sigmoid_base2(x), ceiling_);
    return min_keeping_nan(kGate == Gate::softplus ? softplus_base2(x) : -g, ceiling_);
  }

  // Both are zero where the gate is held.
  template <Gate kGate>
  [[nodiscard]] __device__ GateSlopes slopes(float g, int half) const {
    const float x = slope_ * g + shifts_[half];
    const float f = activate<kGate>(g, half);
    GateSlopes found{1, 0};
    if constexpr (kGate == Gate::softplus)
      found = {-rate_ * sigmoid_base2(x), -rate_ * f * (1 / kLog2E)};
    if constexpr (kGate == Gate::bounded) {
      const float per_x = -rate_ * sigmoid_slope_base2(x) * (1 / (kLog2E * kLog2E));
      found = {per_x * slope_, per_x == 0 ? 0 : per_x * x};
    }
    return f >= ceiling_ ? GateSlopes{} : found;
  }

 private:
  float slope_;
  float shifts_[2];
  float rate_;
  float ceiling_;
};

class GateLane {
 public:
  __device__ static int channel(int warp) {
    return warp * kGateChannelsPerWarp + lane_index() / 16 * kTile + lane_index() % 8 * 2;
  }
  __device__ static int tile() { return lane_index() / 8 % 2; }

  __device__ GateLane(const KdaProblem& problem, int head, int warp)
      : channel_(channel(warp)), function_(problem, head, channel(warp)) {}

  template <Gate kGate>
  [[nodiscard]] __device__ float2 activate(float2 g) const {
    return {function_.activate<kGate>(g.x, 0), function_.activate<kGate>(g.y, 1)};
  }

  // Takes the tile's rows in order, and adds each one's activation to `sum`.
  template <typename Chunk>
  __device__ void store_decay(Chunk& chunk, int row, float2 activation, float2& sum) const {
    sum = row == 0 ? activation : float2{sum.x + activation.x, sum.y + activation.y};
    *reinterpret_cast<float2*>(chunk.decay_row(channel_ / kTile, tile(), row) +
                               slot_order(channel_ % kTile)) = {
        fast_exp2(kHeadroomBits - function_.rate() * sum.x),
        fast_exp2(kHeadroomBits - function_.rate() * sum.y)};
  }

  // The two lanes of a channel pair finish one channel each. Gamma compounds over the whole
  // sequence, so it is taken without the headroom, whose addition rounds small sums.
  template <typename Chunk>
  __device__ void store_gamma(Chunk& chunk, float2 sum) const {
    const bool lower = tile() == 1;
    const float total =
        (lower ? sum.y : sum.x) + __shfl_xor_sync(kAllLanes, lower ? sum.x : sum.y, 8);
    chunk.gamma[slot_order(channel_) + tile()] = fast_exp2(-function_.rate() * total);
  }

 private:
  unsigned channel_;
  GateFunction function_;
};

// By how many halvings one token decays a head whose channels share a gate.
__device__ inline float head_halvings(const GateFunction& function, Gate gate, float raw) {
  float activation = 0;
  dispatch_gate(gate, [&](auto kind) { activation = function.activate<kind()>(raw, 0); });
  return function.rate() * activation;
}

// The sum over this lane and those before it.
__device__ inline float running_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

}  // namespace merganser::delta
