#pragma once

#include <cmath>

#include "device/math.cuh"
#include "device/tile.cuh"

// The softmax of attention, on the 16 rows of a warp. A *score* is q . k, and a *logit* is what is
// exponentiated, in base 2: without bias and softcap, score * scale * log2(e).
namespace merganser::attention {

inline constexpr float kLn2 = 0.6931471805599453F;

// One value for each of a lane's two rows.
struct RowValues {
  float x[2];
};

template <int kTiles>
__device__ __forceinline__ void scale_rows(device::Tile (&tiles)[kTiles], RowValues factors) {
#pragma unroll
  for (auto& tile : tiles) {
    tile =
        device::Tile::from([&](int half, int slot) { return tile(half, slot) * factors.x[half]; });
  }
}

class OnlineSoftmax {
 public:
  struct Result {
    RowValues factors;  // that turn the weighted sums of values into the output; 0 with no key
    RowValues lse;      // in natural units; -inf with no key and no sink
  };

  // Turns the next columns into weights, in place, and returns the factors by which sums of earlier
  // weights must be scaled before these are added to them.
  //
  // `scale` makes logits of the tiles and must be positive: pass 1 after to_logits, and otherwise
  // scale * log2(e). Masked elements are -inf. Only with 1 is the largest weight exactly 1, which
  // is why masked tiles, where a row may have a sole key, are scaled beforehand.
  template <int kTiles>
  __device__ __forceinline__ RowValues update(device::Tile (&tiles)[kTiles], float scale) {
    const RowValues factors = raise_maxima(tiles, scale);
    exponentiate(tiles, scale);
    return factors;
  }

  // Whether any lane is `forced`, or has a score far above its row's maximum. If none, raise_maxima
  // may be left out: weights are then at most 2^8, and no sums need scaling. Scores that are not
  // negative order like integers, of which Hopper compares three at once.
  template <int kTiles>
  __device__ __forceinline__ bool is_outgrown_by(const device::Tile (&tiles)[kTiles], float scale,
                                                 bool forced) const {
    constexpr float kHeadroom = 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int largest = 0;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i += 2) {
        largest = __vimax3_s32(largest, __float_as_int(tiles[i / 4](half, i % 4)),
                               __float_as_int(tiles[i / 4](half, i % 4 + 1)));
      }
      forced |= !(fmaf(__int_as_float(largest), scale, -maximum_.x[half]) <= kHeadroom);
    }
    return __any_sync(device::kAllLanes, forced);
  }

  // The two halves of `update`, for a kernel that has work to put between them.
  template <int kTiles>
  __device__ __forceinline__ RowValues raise_maxima(const device::Tile (&tiles)[kTiles],
                                                    float scale) {
    RowValues factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = tiles[0](half, 0);
#pragma unroll
      for (int i = 1; i < 4 * kTiles; ++i) largest = fmaxf(largest, tiles[i / 4](half, i % 4));
      const float earlier = maximum_.x[half];
      maximum_.x[half] = fmaxf(earlier, device::quad_max(largest) * scale);
      factors.x[half] = device::fast_exp2(earlier - base(maximum_.x[half]));
      sum_.x[half] *= factors.x[half];
    }
    return factors;
  }

  template <int kTiles>
  __device__ __forceinline__ void exponentiate(device::Tile (&tiles)[kTiles], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = base(maximum_.x[half]);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        float& element = tiles[i / 4](half, i % 4);
        element = device::fast_exp2(fmaf(element, scale, -offset));
        sum_.x[half] += element;
      }
    }
  }

  // Whether any of the warp's logits is more than `slack` above its row's maximum. Until one is, a
  // kernel may leave out raise_maxima, and gets weights of up to 2^slack.
  template <int kTiles>
  __device__ __forceinline__ bool exceeds_maxima(const device::Tile (&logits)[kTiles],
                                                 float slack) const {
    bool exceeds = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = logits[0](half, 0);
#pragma unroll
      for (int i = 1; i < 4 * kTiles; ++i) largest = fmaxf(largest, logits[i / 4](half, i % 4));
      exceeds |= largest > maximum_.x[half] + slack;
    }
    return __any_sync(device::kAllLanes, exceeds) != 0;
  }

  // A sink is one more logit of its row, in natural units, whose value is zero. -inf is no sink.
  [[nodiscard]] __device__ __forceinline__ Result finish(RowValues sinks) const {
    Result result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = sinks.x[half] * device::kLog2E;
      const float offset = base(fmaxf(maximum_.x[half], sink));
      const float share = device::fast_exp2(maximum_.x[half] - offset);
      const float total = device::quad_sum(sum_.x[half]) * share + device::fast_exp2(sink - offset);
      result.factors.x[half] = total == 0 ? 0 : share * device::fast_reciprocal(total);
      result.lse.x[half] = (offset + __log2f(total)) * kLn2;
    }
    return result;
  }

  [[nodiscard]] __device__ __forceinline__ Result finish(float sink = -INFINITY) const {
    return finish({{sink, sink}});
  }

 private:
  // A row that has seen no key must not compute -inf minus -inf.
  __device__ static float base(float maximum) { return maximum == -INFINITY ? 0 : maximum; }

  RowValues maximum_{{-INFINITY, -INFINITY}};  // a logit, the same in the four lanes of a row
  RowValues sum_{{0, 0}};                      // over this lane's columns only
};

// The backward pass rebuilds each probability from `lse`, here in base 2 and +inf for a row that
// has no key. The gradient of a logit in natural units is then p (grad_p - row_sum).

// For tiles that need no mask; `scale` includes log2(e).
__device__ inline float probability_of_score(float score, float scale, float lse) {
  return device::fast_exp2(fmaf(score, scale, -lse));
}

// For tiles that went through to_logits. What is 1 within the rounding of lse is exactly 1.
__device__ inline float probability_of_logit(float logit, float lse) {
  const float difference = logit - lse;
  return difference > -fmaf(fabsf(lse), 0x1p-21F, 0x1p-14F) ? 1 : device::fast_exp2(difference);
}

// Its gradient. For a row's sole key, grad_p - row_sum is nothing but rounding error, which large
// keys would magnify, unless lse has a gradient of its own. A masked element's grad_p may be NaN.
__device__ inline float logit_gradient(float p, float grad_p, float row_sum, bool has_grad_lse) {
  return p == 0 || (p == 1 && !has_grad_lse) ? 0 : p * (grad_p - row_sum);
}

// The derivative of the softcap, from the logit that it gave. Zero for a masked one.
__device__ inline float softcap_slope(float logit, float softcap) {
  const float ratio = logit * device::fast_reciprocal(softcap * device::kLog2E);
  return fmaxf(1 - ratio * ratio, 0);
}

}  // namespace merganser::attention
