#include <algorithm>
#include <cmath>
#include <utility>

#include "device/dependent_launch.cuh"
#include "device/math.cuh"
#include "device/transposed_reduce.cuh"
#include "rowwise/attention_residual/problem.h"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/common/streams.h"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/norm/splits.h"

namespace merganser::rowwise::residual {
namespace {

using device::Reuse;

__device__ int column_of(int vector) { return (vector * blockDim.x + threadIdx.x) * kVectorWidth; }

__device__ float exp_of(float x) { return device::fast_exp2(x * device::kLog2E); }

// A thread's columns of so many sources of a token. Those past the last are zeros.
template <typename Io, int kCount>
struct Batch {
  Io::Vector vectors[kCount][kVectors];

  template <Reuse kReuse = Reuse::none>
  __device__ static Batch load(const Inputs& p, int token, int first) {
    Batch batch;
    for_each([&](int s, int v) {
      batch.vectors[s][v] = Io::template load<kReuse>(
          p.sources, column_of(v), columns_of(p, token, first + s), token, first + s);
    });
    return batch;
  }

  __device__ static void prefetch(const Inputs& p, int token, int first) {
    for_each([&](int s, int v) {
      Io::prefetch(p.sources, column_of(v), columns_of(p, token, first + s), token, first + s);
    });
  }

  __device__ static int columns_of(const Inputs& p, int token, int source) {
    return token < p.tokens && source < p.count ? p.columns : 0;
  }

  __device__ static void for_each(auto visit) {
#pragma unroll
    for (int i = 0; i < kCount * kVectors; ++i) visit(i / kVectors, i % kVectors);
  }
};

// A block's way through the sources of every n-th token.
struct Cursor {
  int token = static_cast<int>(blockIdx.x);
  int first = 0;

  __device__ void advance(const Inputs& p, int sources) {
    first += sources;
    if (first < p.count) return;
    first = 0;
    token += static_cast<int>(gridDim.x);
  }
};

// Four sums over the block, for every thread. RowReduce takes three times the shuffles, and this
// kernel has no other block to hide them behind.
class BlockSums {
 public:
  __device__ BlockSums() {
    if (threadIdx.x < kWarpSize) {
      for (int i = blockDim.x / kWarpSize * 4 + threadIdx.x; i < kPartials; i += kWarpSize)
        partials(0)[i] = partials(1)[i] = 0;
    }
  }

  __device__ void reduce(float (&sums)[4]) {
    const int lane = device::lane_index();
    float* own = partials(buffer_ ^= 1);
    float sum = device::transposed_sum(sums);
    if (lane < 4) own[threadIdx.x / kWarpSize * 4 + lane] = sum;
    __syncthreads();
    sum = own[lane] + own[lane + kWarpSize];
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      sum += device::shuffle_xor(sum, distance);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = __shfl_sync(device::kAllLanes, sum, i);
  }

 private:
  static constexpr int kPartials = kMaxThreads / kWarpSize * 4;
  static_assert(kPartials == 2 * kWarpSize);

  __device__ static float* partials(int buffer) {
    __shared__ float storage[2][kPartials];
    return storage[buffer];
  }

  int buffer_ = 0;
};

// An online softmax over the sources, so each is read once. Blocks are persistent, and load a
// token's first sources while they finish the one before.
template <typename Io>
__global__ void __launch_bounds__(kMaxThreads)
    residual_mix_kernel(const __grid_constant__ Problem p) {
  constexpr int kAtOnce = 2;
  using Sources = Batch<Io, kAtOnce>;
  device::join_chain();
  Cursor own;
  Sources batch = Sources::load(p, own.token, 0);
  Cursor ahead;
  const auto prefetch_next = [&] {
    ahead.advance(p, kAtOnce);
    Sources::prefetch(p, ahead.token, ahead.first);
  };
  prefetch_next();
  prefetch_next();
  typename Io::Floats weight[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v)
    weight[v] = Io::load_weights(p.weight, column_of(v), p.columns);

  BlockSums block;
  const float per_column = 1 / static_cast<float>(p.columns);
  float top = -INFINITY;
  float total = 0;
  float sums[kVectors][kVectorWidth]{};
#pragma unroll 1
  while (own.token < p.tokens) {
    const int token = own.token;
    const int first = own.first;
    own.advance(p, kAtOnce);
    const Sources next = Sources::load(p, own.token, own.first);
    prefetch_next();
    Sums<2 * kAtOnce> products;  // of each source with itself, and with the weight
    Sources::for_each([&](int s, int v) {
      const auto& source = batch.vectors[s][v];
      products.values[2 * s] = add_products(products.values[2 * s], source, source);
      products.values[2 * s + 1] = add_products(products.values[2 * s + 1], source, weight[v]);
    });
    block.reduce(products.values);

    float shares[kAtOnce];
    const float old_top = top;
#pragma unroll
    for (int s = 0; s < kAtOnce; ++s) {
      const float logit =
          products.values[2 * s + 1] * inverse_root(products.values[2 * s] * per_column, p.eps);
      shares[s] = first + s < p.count ? logit : -INFINITY;
      top = fmaxf(top, shares[s]);
    }
    const float kept = exp_of(old_top - top);
    total *= kept;
#pragma unroll
    for (float& share : shares) {
      share = exp_of(share - top);
      total += share;
    }
    Sources::for_each([&](int s, int v) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i)
        sums[v][i] =
            fmaf(shares[s], batch.vectors[s][v][i], s == 0 ? sums[v][i] * kept : sums[v][i]);
    });
    if (own.first == 0) {
      const float factor = 1 / total;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Io::store(Io::Vector::from([&](int i) { return std::exchange(sums[v][i], 0) * factor; }),
                  p.x, column_of(v), p.columns, token);
      }
      top = -INFINITY;
      total = 0;
    }
    batch = next;
  }
}

// What the backward pass keeps of a source in shared memory.
struct Terms {
  // Each warp's products of the source with itself, with the weight and with the gradient.
  Sums<3> of_warps[kMaxThreads / kWarpSize];
  float inverse_rms, logit, along;
  // Its gradient is share grad_x + of_product weight + of_source source.
  float share, of_product, of_source;
};

// By one warp, with a lane to a source.
__device__ void find_terms(Terms* terms, const Inputs& p) {
  const auto for_own = [&](auto visit) {
    for (int s = device::lane_index(); s < p.count; s += kWarpSize) visit(terms[s]);
  };
  float top = -INFINITY;
  for_own([&](Terms& own) {
    Sums<3> products;
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp)
      products = products + own.of_warps[warp];
    own.inverse_rms = inverse_rms(products.values[0], p.columns, p.eps);
    own.logit = products.values[1] * own.inverse_rms;
    own.along = products.values[2];
    top = fmaxf(top, own.logit);
  });
  top = device::warp_reduce(top, [](float a, float b) { return fmaxf(a, b); });
  Sums<2> sums;
  for_own([&](Terms& own) {
    own.share = exp_of(own.logit - top);
    sums.values[0] += own.share;
    sums.values[1] += own.share * own.along;
  });
  sums = device::warp_sum(sums);
  const float mean = sums.values[1] / sums.values[0];
  for_own([&](Terms& own) {
    own.share /= sums.values[0];
    own.of_product = own.share * (own.along - mean) * own.inverse_rms;
    own.of_source = -own.of_product * own.logit * own.inverse_rms / static_cast<float>(p.columns);
  });
}

// No source's gradient is known before all have been read, so a block reads its token again, from
// the caches. The forward pass's rounded result would spare that, but lose a peaked softmax's
// digits.
template <typename Io>
__global__ void __launch_bounds__(kMaxThreads)
    residual_gradients_kernel(const __grid_constant__ BackwardProblem p, const View<3> partials) {
  constexpr int kAtOnce = 8 / sizeof(typename Io::Element);
  using Sources = Batch<Io, kAtOnce>;
  Terms* terms = &device::shared_storage<Terms>();
  typename Io::Floats weight[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v)
    weight[v] = Io::load_weights(p.weight, column_of(v), p.columns);
  float grad_weight[kVectors][kVectorWidth]{};

#pragma unroll 1
  for (auto token = static_cast<int>(blockIdx.x); token < p.tokens; token += gridDim.x) {
    typename Io::Vector upstream[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      upstream[v] = Io::load(p.grad_x, column_of(v), p.columns, token);
    int first = 0;
#pragma unroll 1
    for (; first < p.count; first += kAtOnce) {
      const auto batch = Sources::template load<Reuse::often>(p, token, first);
      Sources::prefetch(p, token, first + kAtOnce);
#pragma unroll
      for (int s = 0; s < kAtOnce; ++s) {
        if (first + s >= p.count) break;
        Sums<3> products;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const auto& source = batch.vectors[s][v];
          products.values[0] = add_products(products.values[0], source, source);
          products.values[1] = add_products(products.values[1], source, weight[v]);
          products.values[2] = add_products(products.values[2], source, upstream[v]);
        }
        products = device::warp_sum(products);
        if (device::lane_index() == 0)
          terms[first + s].of_warps[threadIdx.x / kWarpSize] = products;
      }
    }
    const int next = token + static_cast<int>(gridDim.x);
    Sources::prefetch(p, next, 0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      Io::prefetch(p.grad_x, column_of(v), next < p.tokens ? p.columns : 0, next);
    __syncthreads();
    if (threadIdx.x < kWarpSize) find_terms(terms, p);
    __syncthreads();

    // Back from what was read last.
#pragma unroll 1
    while ((first -= kAtOnce) >= 0) {
      const auto batch = Sources::load(p, token, first);
      Sources::for_each([&](int s, int v) {
        if (first + s >= p.count) return;
        const Terms& own = terms[first + s];
        const float share = own.share, of_product = own.of_product, of_source = own.of_source;
        const auto gradient = Io::Vector::from([&](int i) {
          const float source = batch.vectors[s][v][i];
          grad_weight[v][i] += of_product * source;
          return share * upstream[v][i] + of_product * weight[v][i] + of_source * source;
        });
        Io::store(gradient, p.grad_sources, column_of(v), p.columns, token, first + s);
      });
    }
  }

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Io::store_floats(Io::Floats::from([&](int i) { return grad_weight[v][i]; }), partials,
                     column_of(v), p.columns, blockIdx.x, 0);
  }
}

}  // namespace

void forward_on_gpu(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  dispatch_io(
      p.sources.dtype, are_regular(p.columns, p.sources, p.weight, p.x), [&]<typename Io>(Io) {
        device::LaunchShape shape{.threads = dim3(p.threads())};
        shape.blocks =
            std::min(p.tokens, device::resident_clusters(residual_mix_kernel<Io>, shape, context));
        device::launch_dependent(residual_mix_kernel<Io>, shape, context, p);
      });
}

void backward_on_gpu(const BackwardProblem& p, const Context& context) {
  const int blocks = p.blocks(device_info(context.device).multiprocessors);
  const View<3> partials = float_rows(static_cast<float*>(context.workspace), p.columns);
  const bool regular = are_regular(p.columns, p.sources, p.weight, p.grad_x, p.grad_sources);
  if (blocks > 0) {
    dispatch_io(p.sources.dtype, regular, [&]<typename Io>(Io) {
      device::launch(residual_gradients_kernel<Io>,
                     {.blocks = dim3(blocks),
                      .threads = dim3(p.threads()),
                      .shared_bytes = p.count * sizeof(Terms)},
                     context, p, partials);
    });
  }
  launch_weight_sum(partials, blocks, as_one_row(p.grad_weight), 1, p.columns, context);
}

}  // namespace merganser::rowwise::residual
