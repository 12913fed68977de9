#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/append/problem.h"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention::append::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kMostTokens = kThreads;  // of a thread block
constexpr int kBytesInFlight = 64;     // of a thread

// A thread block has the keys of so many neighbouring tokens, or their values.
struct Tiling {
  int tokens;
  Divisor by_token[2], by_head[2];  // in vectors, of keys and of values
};

// The slots of a block's tokens. Every block looks through the runs of all later tokens for those
// that have the same slots, so no slot is written twice, and that takes no workspace.
class Slots {
 public:
  // By the whole block. Returns whether the boundaries are in order.
  __device__ bool find(const AppendProblem& problem, Range tokens) {
    const auto thread = static_cast<int>(threadIdx.x);
    for (int i = thread; i < kBuckets; i += kThreads) buckets_[i] = kEmpty;
    __syncthreads();

    if (const int token = tokens.begin + thread; token < tokens.end) {
      const Run run = problem.run_of(token);
      slots_[thread] = run.slot(token);
      if (run.page >= 0 && (thread == 0 || token == run.first_token)) insert(run, thread);
    }
    bool in_order = true;
    // From the last thread, which has the least to do above.
    const int rank = kThreads - 1 - thread;
    for (int i = rank; problem.packed && i < problem.entries(); i += kThreads)
      in_order &= problem.in_order(i);

    // The first is looked up while the block's own are.
    const int listed = problem.listed_runs();
    int index = problem.first_listed_after(tokens.begin) + rank;
    Run other = index < listed ? problem.listed_run(index) : Run();
    __syncthreads();
#pragma unroll 1
    while (true) {
      if (other.page >= 0) drop_overwritten(other, tokens);
      index += kThreads;
      if (index >= listed) break;
      other = problem.listed_run(index);
    }
    return __syncthreads_and(static_cast<int>(in_order)) != 0;
  }

  [[nodiscard]] __device__ Slot operator[](int index) const { return slots_[index]; }

 private:
  // The runs are in a hash table of pages, with linear probing. It is at most half full.
  static constexpr int kBucketBits = 9;
  static constexpr int kBuckets = 1 << kBucketBits;
  static constexpr int kEmpty = -1;
  static_assert(kBuckets >= 2 * kMostTokens);

  __device__ static unsigned hash(int page) {
    return static_cast<unsigned>(page) * 0x9e3779b1 >> (32 - kBucketBits);
  }

  __device__ void insert(const Run& run, int index) {
    runs_[index] = run;
    unsigned bucket = hash(run.page);
    while (atomicCAS(&buckets_[bucket], kEmpty, index) != kEmpty) bucket = (bucket + 1) % kBuckets;
  }

  __device__ void drop_overwritten(const Run& other, Range tokens) {
#pragma unroll 1
    for (unsigned bucket = hash(other.page); buckets_[bucket] != kEmpty;
         bucket = (bucket + 1) % kBuckets) {
      const Range lost = runs_[buckets_[bucket]].overwritten_by(other) & tokens;
#pragma unroll 1
      for (int token = lost.begin; token < lost.end; ++token)
        atomicExch(&slots_[token - tokens.begin].page, kNoPage);
    }
  }

  Slot slots_[kMostTokens];
  Run runs_[kMostTokens];
  int buckets_[kBuckets];
};

template <typename T>
__device__ void store(const device::Vector<T>& vector, float scale, const View<4>& cache,
                      std::int64_t offset) {
  const auto scaled = [&](int i) { return vector[i] / scale; };
  if (cache.dtype == DType::float8_e4m3fn) {
    std::uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      bytes |= std::uint64_t{saturated_e4m3(scaled(i))} << 8 * i;
    *reinterpret_cast<std::uint64_t*>(cache.at<std::uint8_t>() + offset) = bytes;
  } else {
    device::store_aligned_if(true, scale == 1 ? vector : device::Vector<T>::from(scaled),
                             cache.at<T>() + offset);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    append_to_cache_kernel(const __grid_constant__ AppendProblem problem,
                           const __grid_constant__ Tiling tiling) {
  constexpr int kAtOnce = kBytesInFlight / sizeof(device::Vector<T>);
  const Transfer& transfer = blockIdx.y == 0 ? problem.keys : problem.values;
  const Divisor& by_token = tiling.by_token[blockIdx.y];
  const Divisor& by_head = tiling.by_head[blockIdx.y];
  const int first_token = static_cast<int>(blockIdx.x) * tiling.tokens;
  const Range tokens{first_token, min(first_token + tiling.tokens, problem.all_tokens())};
  const unsigned end = tokens.size() * (problem.heads * transfer.size / kVectorWidth);

  struct Place {
    unsigned token, head, channel;
  };
  const auto place = [&](unsigned vector) {
    const unsigned within = by_token.remainder(vector);
    return Place{by_token.quotient(vector), by_head.quotient(within),
                 by_head.remainder(within) * kVectorWidth};
  };
  device::Vector<T> vectors[kAtOnce]{};
  const auto load = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto [own, head, channel] = place(first + i * kThreads);
      const unsigned token = first_token + own;
      const T* row = transfer.tokens.at<T>(problem.by_tokens.quotient(token),
                                           problem.by_tokens.remainder(token), head);
      device::load_aligned_if<device::Reuse::none>(first + i * kThreads < end, vectors[i],
                                                   row + channel);
    }
  };

  // The first loads are on their way while the slots are found.
  unsigned first = threadIdx.x;
  load(first);
  auto& slots = device::shared_storage<Slots>();
  const float scale = slots.find(problem, tokens) ? transfer.scale : NAN;
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads >= end) return;
      const auto [own, head, channel] = place(first + i * kThreads);
      if (const Slot slot = slots[own]; slot.page >= 0) {
        store(vectors[i], scale, transfer.cache,
              transfer.cache.offset(slot.page, slot.offset, head) + channel);
      }
    }
    first += kAtOnce * kThreads;
    if (first >= end) return;
    load(first);
  }
}

// Small calls are spread over the card. In large ones, a block moves at least a vector for each
// run that it looks at.
Tiling tiling_for(const AppendProblem& problem, int multiprocessors) {
  constexpr std::int64_t kUsualVectors = 8 * kThreads;
  const int keys = problem.keys.size / kVectorWidth;
  const int values = problem.values.size / kVectorWidth;
  const std::int64_t of_token = std::max(problem.heads * std::max(keys, values), 1);
  const std::int64_t spread = of_token * problem.all_tokens() / (2 * multiprocessors);
  const std::int64_t vectors = std::max<std::int64_t>(
      std::clamp<std::int64_t>(spread, kThreads, kUsualVectors), problem.listed_runs());
  return {.tokens = static_cast<int>(std::clamp<std::int64_t>(vectors / of_token, 1, kMostTokens)),
          .by_token = {Divisor(problem.heads * keys), Divisor(problem.heads * values)},
          .by_head = {Divisor(keys), Divisor(values)}};
}

}  // namespace

void run(const AppendProblem& problem, const Context& context) {
  if (problem.empty()) return;
  const Tiling tiling = tiling_for(problem, device_info(context.device).multiprocessors);
  const device::LaunchShape shape{.blocks = dim3(ceil_div(problem.all_tokens(), tiling.tokens),
                                                 problem.values.size > 0 ? 2 : 1),
                                  .threads = kThreads,
                                  .shared_bytes = sizeof(Slots)};
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    device::launch(append_to_cache_kernel<T>, shape, context, problem, tiling);
  };
  if (problem.keys.tokens.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.keys.tokens.dtype, launch);
}

}  // namespace merganser::attention::append::sm80
