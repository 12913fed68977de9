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

class GateLane {
 public:
  __device__ static int channel(int warp) {
    return warp * kGateChannelsPerWarp + lane_index() / 16 * kTile + lane_index() % 8 * 2;
  }
  __device__ static int tile() { return lane_index() / 8 % 2; }

  // Every gate is rate x f(slope x g + shift) halvings, for an f that is never negative.
  __device__ GateLane(const KdaProblem& problem, int head, int warp) : channel_(channel(warp)) {
    const auto bias = [&](int i) {
      return problem.dt_bias ? load_float(problem.dt_bias, head, min(i, problem.key_size - 1))
                             : 0.0F;
    };
    // Never quite zero, or the neutral gate would become a NaN.
    const float a = problem.a_log ? expf(load_float(problem.a_log, head)) + FLT_MIN : 1.0F;
    const bool bounded = problem.gate == Gate::bounded;
    slope_ = bounded ? a * kLog2E : kLog2E;
    shift_ = {slope_ * bias(channel(warp)), slope_ * bias(channel(warp) + 1)};
    rate_ =
        problem.gate == Gate::softplus ? a : kLog2E * (bounded ? fabsf(problem.lower_bound) : 1.0F);
    ceiling_ = kMaxHalvings * fast_reciprocal(rate_);
  }

  template <Gate kGate>
  [[nodiscard]] __device__ float2 activate(float2 g) const {
    const auto f = [&](float x, float shift) {
      if constexpr (kGate == Gate::bounded) return sigmoid_base2(slope_ * x + shift);
      return kGate == Gate::softplus ? softplus_base2(slope_ * x + shift) : -x;
    };
    return {min_keeping_nan(f(g.x, shift_.x), ceiling_),
            min_keeping_nan(f(g.y, shift_.y), ceiling_)};
  }

  // Takes the tile's rows in order, and adds each one's activation to `sum`.
  template <typename Chunk>
  __device__ void store_decay(Chunk& chunk, int row, float2 activation, float2& sum) const {
    sum = row == 0 ? activation : float2{sum.x + activation.x, sum.y + activation.y};
    *reinterpret_cast<float2*>(chunk.decay_row(channel_ / kTile, tile(), row) +
                               slot_order(channel_ % kTile)) = {
        fast_exp2(kHeadroomBits - rate_ * sum.x), fast_exp2(kHeadroomBits - rate_ * sum.y)};
  }

  // The two lanes of a channel pair finish one channel each. Gamma compounds over the whole
  // sequence, so it is taken without the headroom, whose addition rounds small sums.
  template <typename Chunk>
  __device__ void store_gamma(Chunk& chunk, float2 sum) const {
    const bool lower = tile() == 1;
    const float total =
        (lower ? sum.y : sum.x) + __shfl_xor_sync(kAllLanes, lower ? sum.x : sum.y, 8);
    chunk.gamma[slot_order(channel_) + tile()] = fast_exp2(-rate_ * total);
  }

 private:
  unsigned channel_;
  float slope_;
  float2 shift_;
  float rate_;
  float ceiling_;
};

}  // namespace merganser::delta
