#pragma once

#include "device/sm80/mma.cuh"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/hyper_connection/problem.h"

// The read's two large gradients on the tensor cores, for bfloat16. Without them, 48 multiply-adds
// for each element take longer than its memory.
namespace merganser::rowwise::hyper {

// Among a token's factors, after those of its products with the weight.
inline constexpr int kOfStream = kLogits;
inline constexpr int kOfGradient = kLogits + 1;

// A warp's columns of one stream, for the tiles of 16 tokens that its block's split has.
//
// A lane's vector, as it lies in memory, is its slots of two fragments. That permutes the columns,
// and the weight is read to match.
class GradientTiles {
  using AccFragment = device::AccFragment;
  using bf16 = device::bf16;
  using Io = VectorIo<bf16, true>;

  static constexpr int kTokens = device::kFragmentSize;
  static constexpr int kQuadColumns = 4 * kVectorWidth;  // that the four lanes of a token load
  static constexpr int kVectors = 2;                     // that a lane has of a token
  static constexpr int kFragments = 2 * kVectors;

 public:
  static constexpr int kColumns = kVectors * kQuadColumns;

  __device__ GradientTiles(const ReadBackwardProblem& p, const BackwardBuffers& buffers)
      : p_(p), buffers_(buffers), stream_(device::warp_index()) {}

  // `partials` is [splits x 24, 4, D].
  __device__ __forceinline__ void run(const View<3>& partials) const {
    constexpr int kAhead = 3;  // of the tile that is on its way to L2
    const int step = static_cast<int>(gridDim.y) * kTokens;
    int first = static_cast<int>(blockIdx.y) * kTokens;
    Tile tile = load(first);
    Weight weight;
    load_weight(weight);
    Sums sums{};
#pragma unroll 1
    for (; first < p_.tokens; first += step) {
      const Factors factors = load_factors(first);
      const Tile next = load(first + step);
      // There are no registers for the next factors.
      device::prefetch_to_l1(
          factors_of(min(first + step + device::lane_index() / 2, p_.tokens - 1)) +
          device::lane_index() % 2 * 16);
      prefetch(first + kAhead * step);
      store_stream_gradient(tile, factors, weight, first);
      add_weight_gradient(sums, tile, factors.of_weight);
      tile = next;
    }
    store_sums(sums, partials);
  }

 private:
  struct Tile {
    Io::Vector stream[2][kVectors], upstream[2][kVectors];  // by half
  };
  struct Factors {
    AccFragment of_weight[2];  // 24 and zeros
    float of_stream[2], of_upstream[2];
  };
  using Weight = AccFragment[kFragments][2];
  // The second of each has the last 8 logits twice: from the factors' high parts, and from the low.
  using Sums = AccFragment[kFragments][2];

  __device__ static int column(int vector, int quad_lane = threadIdx.x % 4) {
    return blockIdx.x * kColumns + vector * kQuadColumns + quad_lane * kVectorWidth;
  }
  [[nodiscard]] __device__ int columns_of(int token) const {
    return token < p_.tokens ? p_.columns : 0;
  }

  [[nodiscard]] __device__ __forceinline__ Tile load(int first) const {
    Tile tile{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + device::fragment_row(half);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        tile.stream[half][v] = Io::load(p_.streams, column(v), columns_of(token), token, stream_);
        tile.upstream[half][v] =
            Io::load<device::Reuse::often>(p_.grad_x, column(v), columns_of(token), token);
      }
    }
    return tile;
  }

  [[nodiscard]] __device__ const float* factors_of(int token) const {
    return buffers_.factors + token * kWarpSize;
  }

  [[nodiscard]] __device__ __forceinline__ Factors load_factors(int first) const {
    Factors own{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + device::fragment_row(half);
      if (token >= p_.tokens) continue;
      const float* factors = factors_of(token);
#pragma unroll
      for (int i = 0; i < kLogits / 8; ++i) {
        const auto pair =
            *reinterpret_cast<const float2*>(factors + 8 * i + device::fragment_column(0));
        own.of_weight[i / 2](half, i % 2 * 2) = pair.x;
        own.of_weight[i / 2](half, i % 2 * 2 + 1) = pair.y;
      }
      own.of_stream[half] = factors[kOfStream];
      own.of_upstream[half] = factors[kOfGradient + stream_];
    }
    return own;
  }

  // Two lanes to a token. One warp of the block takes grad_x too.
  __device__ void prefetch(int first) const {
    const int token = first + device::lane_index() / kVectors;
    const int own = column(device::lane_index() % kVectors, 0);
    Io::prefetch(p_.streams, own, columns_of(token), token, stream_);
    Io::prefetch(p_.grad_x, own, stream_ == 0 ? columns_of(token) : 0, token);
  }

  __device__ __forceinline__ void load_weight(Weight& weight) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      weight[i / 2][i % 2] = AccFragment::from([&](int half, int slot) {
        const int row = device::fragment_row(0);
        const int own = column(i / 4, row / 2) + i / 2 % 2 * 4 + 2 * half + row % 2;
        const int logit = i % 2 * device::kFragmentSize + device::fragment_column(slot);
        if (i % 2 == 1 && slot >= 2) return 0.0F;
        return own < p_.columns ? rounded(*p_.weight.at<float>(logit, stream_, own)) : 0.0F;
      });
    }
  }

  // To TF32, which the tensor cores would do by truncating. Unlike round_for_tf32, it keeps a NaN.
  __device__ static float rounded(float x) {
    std::uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
  }

  __device__ __forceinline__ void store_stream_gradient(const Tile& tile, const Factors& own,
                                                        const Weight& weight, int first) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      AccFragment acc[2]{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const AccFragment factors = AccFragment::from([&](int half, int slot) {
          return i / 2 == 1 && slot >= 2 ? 0 : rounded(own.of_weight[i / 2](half, slot));
        });
        device::mma_tf32(acc[i % 2], factors, weight[2 * v + i % 2][i / 2]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = first + device::fragment_row(half);
        const auto gradient = Io::Vector::from([&](int i) {
          return acc[i / 4](half, i % 4) + own.of_stream[half] * tile.stream[half][v][i] +
                 own.of_upstream[half] * tile.upstream[half][v][i];
        });
        Io::store(gradient, p_.grad_streams, column(v), columns_of(token), token, stream_);
      }
    }
  }

  // The factors are the sums of two bfloat16 numbers, since this gradient is float32.
  __device__ __forceinline__ static void add_weight_gradient(Sums& sums, const Tile& tile,
                                                             const AccFragment (&exact)[2]) {
    const auto high = [&](int i) { return device::pack<bf16>(exact[i]); };
    const auto low = [&](int i) { return device::pack<bf16>(exact[i] - device::unpack(high(i))); };
    const device::OperandFragment<bf16> factors[] = {
        device::transposed(high(0)), device::transposed(low(0)),
        device::transposed<bf16>({{high(1).x[0], high(1).x[1], low(1).x[0], low(1).x[1]}})};
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const auto* upper = tile.stream[0][f / 2].pairs + f % 2 * 2;
      const auto* lower = tile.stream[1][f / 2].pairs + f % 2 * 2;
      const auto stream = device::transposed<bf16>({{upper[0], lower[0], upper[1], lower[1]}});
#pragma unroll
      for (int i = 0; i < 3; ++i) device::mma(sums[f][i / 2], factors[i], stream);
    }
  }

  __device__ __forceinline__ void store_sums(const Sums& sums, const View<3>& partials) const {
#pragma unroll
    for (int i = 0; i < kVectors * kLogits / 8; ++i) {
      const int v = i % kVectors;
      const int eighth = i / kVectors;
      const auto own = Io::Floats::from([&](int e) {
        const AccFragment(&both)[2] = sums[2 * v + e / 4];
        return eighth < 2 ? both[0](eighth, e % 4) : both[1](0, e % 4) + both[1](1, e % 4);
      });
      Io::store_floats(own, partials, column(v), p_.columns,
                       blockIdx.y * kLogits + 8 * eighth + device::fragment_row(0), stream_);
    }
  }

  const ReadBackwardProblem& p_;
  const BackwardBuffers& buffers_;
  int stream_;
};

}  // namespace merganser::rowwise::hyper
