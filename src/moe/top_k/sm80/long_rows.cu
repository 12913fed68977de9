#include <algorithm>
#include <bit>

#include "device/launch.cuh"
#include "moe/top_k/long_rows.cuh"
#include "moe/top_k/output_row.cuh"
#include "moe/top_k/warp_reduce.cuh"

namespace merganser::topk {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kTile = 4096;  // keys that are sorted in shared memory

struct SharedKeys {
  Key* keys;

  __device__ void store(int slot, Key key) const { keys[slot] = key; }
  [[nodiscard]] __device__ Key load(int slot) const { return keys[slot]; }
};

// One step of the bitonic network that merges runs of `half` keys. Its first step mirrors the
// second run, so that every exchange puts the larger key first and the count need not be a power of
// two.
template <typename Keys>
__device__ void bitonic_step(const Keys& keys, int count, int half, int distance) {
  const int flipped = distance == half ? 2 * half - 1 : distance;
#pragma unroll 1
  for (int pair = threadIdx.x;; pair += blockDim.x) {
    const int first = 2 * pair - (pair & (distance - 1));
    if (first >= count) break;
    const int second = first ^ flipped;
    if (second >= count) continue;
    const Key a = keys.load(first);
    const Key b = keys.load(second);
    if (a < b) keys.store(first, b), keys.store(second, a);
  }
  __syncthreads();
}

// The steps within tiles, of the merges of runs from `first_half` to `last_half`.
__device__ void bitonic_steps_in_tiles(const OutputRow& out, int k, int first_half, int last_half) {
  const SharedKeys tile{&device::shared_storage<Key>()};
#pragma unroll 1
  for (int start = 0; start < k; start += kTile) {
    const int count = min(k - start, kTile);
    for (int i = threadIdx.x; i < count; i += blockDim.x) tile.store(i, out.load(start + i));
    __syncthreads();
    for (int half = first_half; half <= last_half; half *= 2) {
      for (int distance = min(half, kTile / 2); distance > 0; distance /= 2)
        bitonic_step(tile, count, half, distance);
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x) out.store(start + i, tile.load(i));
  }
  __syncthreads();
}

__device__ void sort(const OutputRow& out, int k) {
  bitonic_steps_in_tiles(out, k, 1, min(k, kTile) - 1);
  for (int half = kTile; half < k; half *= 2) {
    for (int distance = half; distance >= kTile; distance /= 2)
      bitonic_step(out, k, half, distance);
    bitonic_steps_in_tiles(out, k, half, half);
  }
}

// Reduces within warps and then among them. `identity` changes no result.
template <typename Reduce>
__device__ float block_reduce(float own, float identity, Reduce reduce) {
  __shared__ float warp_totals[kMaxThreads / kWarpSize];
  own = reduce(own);
  if (lane_index() == 0) warp_totals[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  own = reduce(lane_index() < blockDim.x / kWarpSize ? warp_totals[lane_index()] : identity);
  __syncthreads();
  return own;
}

__device__ void apply_softmax(const View<1>& values, int k) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < k; i += blockDim.x) visit(i, device::load_float(values, i));
  };
  float largest = -INFINITY;
  for_each([&](int, float value) { largest = device::max_keeping_nan(largest, value); });
  largest = block_reduce(largest, -INFINITY, [](float own) { return warp_max(own); });
  float sum = 0;
  for_each([&](int, float value) { sum += exp_of_difference(value, largest); });
  const float inverse = 1 / block_reduce(sum, 0, [](float own) { return warp_sum(own); });
  for_each([&](int i, float value) {
    device::store_float(exp_of_difference(value, largest) * inverse, values, i);
  });
}

// Sorts a long row's top k in place, and takes their softmax.
__global__ void __launch_bounds__(kMaxThreads)
    top_k_finish_kernel(const __grid_constant__ TopKProblem p) {
  const OutputRow out(p, blockIdx.x);
  if (p.sorted) sort(out, p.k);
  if (p.softmax) apply_softmax(out.values, p.k);
}

}  // namespace

void launch_finish(const TopKProblem& p, const Context& context) {
  // With rows to spare, smaller blocks wait less at their barriers.
  const bool few_rows = p.x.shape.rows <= device_info(context.device).multiprocessors;
  const unsigned pairs = std::bit_ceil<unsigned>(p.k) / 2;
  device::launch(
      top_k_finish_kernel,
      {.blocks = static_cast<unsigned>(p.x.shape.rows),
       .threads = std::clamp<unsigned>(few_rows ? pairs : pairs / 4, kWarpSize, kMaxThreads),
       .shared_bytes = std::min(p.k, kTile) * sizeof(Key)},
      context, p);
}

template void launch_long_rows<Tier::sm80>(const TopKProblem&, const LongRowConfig&,
                                           const Context&);

}  // namespace merganser::topk
