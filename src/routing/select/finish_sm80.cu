#include <algorithm>
#include <bit>

#include "device/launch.cuh"
#include "routing/select/lanes.cuh"
#include "routing/select/winners.cuh"

// Sorts a long row's winners where they lie, and takes their softmax.
namespace merganser::selection {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kTile = 4096;  // keys that are sorted in shared memory

struct SharedKeys {
  Key* keys;

  __device__ void store(int place, Key key) const { keys[place] = key; }
  [[nodiscard]] __device__ Key load(int place) const { return keys[place]; }
};

// One step of the bitonic network that merges runs of `half` keys. Its first step mirrors the
// second run, so that every exchange puts the larger key first and the count need not be a power of
// two.
template <typename Keys>
__device__ void exchange(const Keys& keys, int count, int half, int distance) {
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
__device__ void exchange_in_tiles(const Winners& winners, int k, int first_half, int last_half) {
  const SharedKeys tile{&device::shared_storage<Key>()};
#pragma unroll 1
  for (int start = 0; start < k; start += kTile) {
    const int count = min(k - start, kTile);
    for (int i = threadIdx.x; i < count; i += blockDim.x) tile.store(i, winners.load(start + i));
    __syncthreads();
    for (int half = first_half; half <= last_half; half *= 2) {
      for (int distance = min(half, kTile / 2); distance > 0; distance /= 2)
        exchange(tile, count, half, distance);
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x) winners.store(start + i, tile.load(i));
  }
  __syncthreads();
}

__device__ void sort(const Winners& winners, int k) {
  exchange_in_tiles(winners, k, 1, min(k, kTile) - 1);
  for (int half = kTile; half < k; half *= 2) {
    for (int distance = half; distance >= kTile; distance /= 2)
      exchange(winners, k, half, distance);
    exchange_in_tiles(winners, k, half, half);
  }
}

// Reduces within warps and then among them. `neutral` changes no result.
template <typename Reduce>
__device__ float over_block(float own, float neutral, Reduce reduce) {
  __shared__ float of_warps[kMaxThreads / kWarpSize];
  own = reduce(own);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  own = reduce(lane_index() < blockDim.x / kWarpSize ? of_warps[lane_index()] : neutral);
  __syncthreads();
  return own;
}

__device__ void take_softmax(const View<1>& values, int k) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < k; i += blockDim.x) visit(i, device::load_float(values, i));
  };
  float largest = -INFINITY;
  for_each([&](int, float value) { largest = device::max_keeping_nan(largest, value); });
  largest = over_block(largest, -INFINITY, [](float own) { return lanes_max(own); });
  float sum = 0;
  for_each([&](int, float value) { sum += exp_of_difference(value, largest); });
  const float inverse = 1 / over_block(sum, 0, [](float own) { return lanes_sum(own); });
  for_each([&](int i, float value) {
    device::store_float(exp_of_difference(value, largest) * inverse, values, i);
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    top_k_finish_kernel(const __grid_constant__ TopKProblem p) {
  const Winners winners(p, blockIdx.x);
  if (p.sorted) sort(winners, p.k);
  if (p.softmax) take_softmax(winners.values, p.k);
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

}  // namespace merganser::selection
