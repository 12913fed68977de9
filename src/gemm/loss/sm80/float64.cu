// The rare rows whose logits are too large for float32, again in float64: a product for their sums,
// and another for G. A block with no such row only reads its tokens' log-sum-exps.
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "gemm/loss/patches.cuh"

namespace merganser::matmul::loss {
namespace {

// In a product, a thread takes one class of each token. Between products, a warp takes one token.
constexpr int kTokens = 8;
constexpr int kThreads = kTokens * kWarpSize;
constexpr int kClasses = kThreads;
constexpr int kTileK = 16;

struct SharedTiles {
  float weight[kClasses][kTileK + 1];
  double x[kTokens][kTileK];
  double logits[kTokens][kClasses];
};

// Zero outside the matrix.
__device__ float element(const Matrix& matrix, int rows, int columns, int row, int k) {
  return row < rows && k < columns ? device::load_float(matrix, 0, 0, row, k) : 0;
}

// Fills tiles.logits. By the whole block.
__device__ void multiply_tile(SharedTiles& tiles, const Product& p, int first_token,
                              int first_class) {
  const int thread = static_cast<int>(threadIdx.x);
  const bool k_major = p.b.stride[kColumnAxis] == 1;
  double acc[kTokens]{};
  for (int first = 0; first < p.k; first += kTileK) {
#pragma unroll 4
    for (int i = thread; i < kClasses * kTileK; i += kThreads) {
      const int c = k_major ? i / kTileK : i % kClasses;
      const int k = k_major ? i % kTileK : i / kClasses;
      tiles.weight[c][k] = element(p.b, p.n, p.k, first_class + c, first + k);
    }
    if (const int token = thread / kTileK, k = thread % kTileK; token < kTokens)
      tiles.x[token][k] = element(p.a, p.m, p.k, first_token + token, first + k);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kTileK; ++k) {
      const double weight = tiles.weight[thread][k];
#pragma unroll
      for (int token = 0; token < kTokens; ++token) acc[token] += tiles.x[token][k] * weight;
    }
    __syncthreads();
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) tiles.logits[token][thread] = acc[token];
  __syncthreads();
}

// Calls visit(c, z(c)) for this lane's classes of its warp's token. By the whole block.
template <typename Visit>
__device__ void for_each_logit(SharedTiles& tiles, const Product& p, const Labels& labels,
                               Visit visit) {
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  for (int first = 0; first < p.n; first += kClasses) {
    multiply_tile(tiles, p, static_cast<int>(blockIdx.x) * kTokens, first);
#pragma unroll 1
    for (int c = device::lane_index(); c < min(kClasses, p.n - first); c += kWarpSize)
      visit(first + c, capped(tiles.logits[warp][c], labels));
    __syncthreads();
  }
}

__device__ PartialRowSums over_warp(PartialRowSums sums) {
  return device::warp_reduce(sums, [](PartialRowSums own, PartialRowSums other) {
    own.raise_to(other.largest);
    other.raise_to(own.largest);
    return PartialRowSums{own.largest, own.others + other.others, own.target + other.target,
                          own.weights + other.weights, own.weighted + other.weighted};
  });
}

__global__ void __launch_bounds__(kThreads)
    linear_loss_rescore_kernel(const __grid_constant__ Product logits,
                               const __grid_constant__ Chunk chunk) {
  __shared__ SharedTiles tiles;
  const Labels& labels = chunk.labels;
  const int token = static_cast<int>(blockIdx.x * kTokens + threadIdx.x / kWarpSize);
  const bool is_large =
      token < labels.tokens && fabsf(chunk.target_logits[token]) > kLargestFloatLogSumExp;
  if (!__syncthreads_or(is_large)) return;

  const int target = is_large ? Label(labels, token).index : -1;
  const auto weight = [&](int c) { return labels.smoothing == 0 ? 0 : class_weight(labels, c); };
  PartialRowSums sums;
  for_each_logit(tiles, logits, labels,
                 [&](int c, double z) { sums.add(z, weight(c), c == target); });
  const RowTerms<double> terms(labels, *chunk.totals, class_weight(labels, target),
                               over_warp(sums).of_whole_row());
  if (is_large && device::lane_index() == 0) {
    if (chunk.losses) *chunk.losses.at<float>(token) = static_cast<float>(terms.loss);
    if (chunk.gradient) *chunk.row_scale.at<float>(token) = static_cast<float>(terms.scale);
  }
  if (!chunk.gradient) return;

  for_each_logit(tiles, logits, labels, [&](int c, double z) {
    if (!is_large) return;
    const auto entry = static_cast<float>(terms.entry(labels, z, weight(c), c == target));
    device::store_float(entry, chunk.gradient, 0, 0, token, c);
  });
  const int columns = chunk.patches() * kPatchColumns;
  for (int c = labels.classes + device::lane_index(); is_large && c < columns; c += kWarpSize)
    device::store_float(0, chunk.gradient, 0, 0, token, c);
}

}  // namespace

void rescore_large_rows(const Product& logits, const Chunk& chunk, const Context& context) {
  // A cap bounds the log-sum-exp, to which 2^30 classes add less than 21.
  if (chunk.labels.softcap != 0 && chunk.labels.softcap + 21 < kLargestFloatLogSumExp) return;
  device::launch(linear_loss_rescore_kernel,
                 {.blocks = ceil_div<unsigned>(logits.m, kTokens), .threads = kThreads}, context,
                 logits, chunk);
}

}  // namespace merganser::matmul::loss
