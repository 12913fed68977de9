#include <cmath>

#include "attention/dense/sm80/boundaries.cuh"
#include "attention/dense_backward/problem.h"
#include "device/launch.cuh"
#include "device/math.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"

// The pass before every backward kernel, in which a thread block takes one row block of one head,
// and two small passes after them.
namespace merganser::attention::dense_backward::sm80 {
namespace {

using namespace device;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLanesPerRow = 8;
constexpr int kRowsPerPass = kThreads / kLanesPerRow;
constexpr int kSpan = kLanesPerRow * kVectorWidth;

// In a fixed order.
__device__ float sum_of_block(float value) {
  __shared__ float parts[kWarps];
  parts[warp_index()] = warp_sum(value);
  __syncthreads();
  float total = 0;
#pragma unroll
  for (const float part : parts) total += part;
  return total;
}

// sum(grad_out * out) of a query, by kLanesPerRow lanes. It is 0 for one that is not `wanted`.
template <typename T>
__device__ float row_product(const BackwardProblem& p, int batch, int query, int head,
                             bool wanted) {
  constexpr int kSpans = kMaxHeadSize / kSpan;
  const int first = lane_index() % kLanesPerRow * kVectorWidth;
  Vector<T> out[kSpans]{};
  Vector<T> grad_out[kSpans]{};
#pragma unroll
  for (int i = 0; i < kSpans; ++i) {
    const int column = first + i * kSpan;
    const bool inside = wanted && column < p.value_size;
    load_aligned_if<Reuse::none>(inside, out[i], p.out.at<T>(batch, query, head) + column);
    load_aligned_if<Reuse::none>(inside, grad_out[i],
                                 p.grad_out.at<T>(batch, query, head) + column);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSpans && i * kSpan < p.value_size; ++i) {
#pragma unroll
    for (int j = 0; j < kVectorWidth; ++j) sum += out[i][j] * grad_out[i][j];
  }
  return warp_sum(sum, kLanesPerRow);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    attention_row_terms_kernel(const __grid_constant__ BackwardProblem p, const RowTerms terms,
                               uint4* cleared, std::size_t cleared_count) {
  for (std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x; i < cleared_count;
       i += std::size_t{gridDim.x} * kThreads)
    cleared[i] = {};

  const auto head = static_cast<int>(blockIdx.x % p.heads);
  const auto index = static_cast<int>(blockIdx.x / p.heads);
  if (index >= terms.row_blocks) return;
  const RowBlock row_block = p.masks.row_block(Rows::queries, terms.height, index);
  const auto [batch, band] = p.masks.sequence(row_block.sequence);
  const float sink = p.grad_sinks ? load_float(p.scoring.sinks, head) : -INFINITY;

  float grad_sink = 0;
  bool has_large_rows = false;
#pragma unroll 1
  for (auto row = static_cast<int>(threadIdx.x / kLanesPerRow); row < terms.height;
       row += kRowsPerPass) {
    const int query = row_block.first + row;
    const bool inside = row_block.own.contains(query) && !band.is_padding();
    const float lse = inside ? *p.lse.at<float>(batch, head, query) : -INFINITY;
    const float grad_lse = inside && p.grad_lse ? load_float(p.grad_lse, batch, head, query) : 0;
    const float delta = row_product<T>(p, batch, query, head, inside) - grad_lse;
    if (lane_index() % kLanesPerRow != 0) continue;
    has_large_rows |= is_large_lse(lse);
    const bool left_out = lse == -INFINITY || is_large_lse(lse);
    terms.lse[terms.offset(head, index) + row] = left_out ? INFINITY : lse * kLog2E;
    terms.delta[terms.offset(head, index) + row] = left_out ? 0 : delta;
    if (!left_out && sink != -INFINITY) grad_sink -= fast_exp2((sink - lse) * kLog2E) * delta;
  }
  has_large_rows = __syncthreads_or(has_large_rows) != 0;
  if (p.grad_sinks) grad_sink = sum_of_block(grad_sink);
  if (threadIdx.x == 0)
    terms.summaries[std::int64_t{head} * terms.row_blocks + index] = {grad_sink, has_large_rows};
}

__global__ void __launch_bounds__(kThreads)
    attention_sinks_kernel(const RowTerms terms, const View<1> grad_sinks) {
  const RowBlockSummary* summaries = terms.summaries + std::int64_t{blockIdx.x} * terms.row_blocks;
  float sum = 0;
  for (unsigned i = threadIdx.x; i < terms.row_blocks; i += kThreads)
    sum += summaries[i].grad_sink();
  sum = sum_of_block(sum);
  if (threadIdx.x == 0) store_float(sum, grad_sinks, blockIdx.x);
}

}  // namespace

void preprocess(const BackwardProblem& problem, const RowTerms& terms, std::span<std::byte> cleared,
                const Context& context) {
  // With few queries and many keys, there is more to clear than the row blocks' blocks should take.
  constexpr std::size_t kClearedPerBlock = 64 << 10;
  const auto blocks =
      static_cast<unsigned>(std::max<std::size_t>(std::size_t{1} * problem.heads * terms.row_blocks,
                                                  ceil_div(cleared.size(), kClearedPerBlock)));
  if (blocks > 0) {
    dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
      launch(attention_row_terms_kernel<T>, {blocks, kThreads}, context, problem, terms,
             reinterpret_cast<uint4*>(cleared.data()), cleared.size() / sizeof(uint4));
    });
  }
}

void sum_sink_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context) {
  if (!problem.grad_sinks) return;
  launch(attention_sinks_kernel, {dim3(problem.heads), kThreads}, context, terms,
         problem.grad_sinks);
}

void mark_bad_boundaries(const BackwardProblem& problem, const Context& context) {
  dense::sm80::launch_boundaries(problem, context);
}

}  // namespace merganser::attention::dense_backward::sm80
