#pragma once

#include "delta/kda/chunk.cuh"
#include "device/math.cuh"

// Turns raw gates into a chunk's decays. A warp takes 32 channels. A lane takes two neighbouring
// channels over one half of the chunk, so the running sum is a plain float32 addition.
namespace merganser::delta {

inline constexpr int kGateChannelsPerWarp = 32;

class GateLane {
 public:
  // A lane's 16 rows go in two parts, which halves the registers they need.
  static constexpr int kParts = 2;
  static constexpr int kPartRows = kTile / kParts;
  using Part = float2[kPartRows];

  __device__ static int channel(int warp) {
    return warp * kGateChannelsPerWarp + lane_index() % 16 * 2;
  }
  __device__ static int first_row() { return lane_index() / 16 * kTile; }

  // Every gate is -rate x f(slope x g + shift) halvings, for an f that is never negative.
  __device__ GateLane(const KdaProblem& problem, int head, int warp) : channel_(channel(warp)) {
    const auto bias = [&](int i) {
      return problem.dt_bias && i < problem.key_size ? load_float(problem.dt_bias, head, i) : 0.0F;
    };
    const float a = problem.a_log ? expf(load_float(problem.a_log, head)) : 1.0F;
    const bool bounded = problem.gate == Gate::bounded;
    slope_ = bounded ? a * kLog2E : 1.0F;
    shift_ = {slope_ * bias(channel_), slope_ * bias(channel_ + 1)};
    rate_ = kLog2E * (bounded ? fabsf(problem.lower_bound) : a);
    ceiling_ = kMaxHalvings / rate_;
  }

  [[nodiscard]] __device__ float2 argument(float2 g) const {
    return {slope_ * g.x + shift_.x, slope_ * g.y + shift_.y};
  }

  // Stores the decays of one part, given its arguments and the sum of f before it, which it
  // advances. Rows from `tokens` on do not decay.
  template <typename Chunk>
  __device__ void store_decays(Chunk& chunk, int part, Part& values, float2& sum, Gate gate,
                               int tokens) const {
    if (gate == Gate::bounded) {
      apply(values, [](float x) { return sigmoid_base2(x); });
    } else if (gate == Gate::softplus) {
      apply(values, [](float x) { return softplus(x); });
    } else {
      apply(values, [](float x) { return -x; });
    }
    if (tokens < kChunk) {
#pragma unroll
      for (int t = 0; t < kPartRows; ++t) {
        if (first_row() >= tokens - part * kPartRows - t) values[t] = {};
      }
    }

    const int column = slot_order(channel_ % kTile);
    float* const rows[2] = {chunk.decay_row(channel_ / kTile, first_row()) + column,
                            chunk.decay_row(channel_ / kTile, first_row() + 1) + column};
#pragma unroll
    for (int t = 0; t < kPartRows; ++t) {
      sum = {sum.x + values[t].x, sum.y + values[t].y};
      *reinterpret_cast<float2*>(rows[t % 2] + (part * kPartRows + t / 2 * 2) * kTile) = {
          fast_exp2(kHeadroomBits - rate_ * sum.x), fast_exp2(kHeadroomBits - rate_ * sum.y)};
    }
  }

  // Given the sum after the last part.
  template <typename Chunk>
  __device__ void store_gamma(Chunk& chunk, float2 last) const {
    // The two lanes of a channel pair finish one channel each. Gamma compounds over the whole
    // sequence, so it is taken without the headroom, whose addition rounds small sums.
    const bool second = first_row() != 0;
    const float total =
        (second ? last.y : last.x) + __shfl_xor_sync(kAllLanes, second ? last.x : last.y, 16);
    chunk.gamma[slot_order(channel_) + (second ? 1 : 0)] = fast_exp2(-rate_ * total);
  }

 private:
  template <typename Function>
  __device__ void apply(Part& values, Function f) const {
#pragma unroll
    for (float2& pair : values) {
      pair = {min_keeping_nan(f(pair.x), ceiling_),
              min_keeping_nan(f(pair.y), ceiling_)};
    }
  }

  unsigned channel_;
  float slope_;
  float2 shift_;
  float rate_;
  float ceiling_;
};

}  // namespace merganser::delta
