#pragma once

#include "attention/append/problem.h"

namespace merganser::attention::append {

inline constexpr int kThreads = 256;
inline constexpr int kMostTokens = kThreads;  // of a thread block

// A block's hash table has linear probing, and is at most half full.
inline constexpr int kBucketBits = 9;
inline constexpr int kBuckets = 1 << kBucketBits;
inline constexpr int kEmpty = -1;
static_assert(kBuckets >= 2 * kMostTokens);

__device__ inline unsigned hash(int key) {
  return static_cast<unsigned>(key) * 0x9e3779b1 >> (32 - kBucketBits);
}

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
  int buckets_[kBuckets];  // runs, by their pages
};

// The same from a slot mapping.
class MappedSlots {
 public:
  // That a block should move, for its look through the later tokens to cost little.
  static int least_vectors(const SlotMapping& mapping) { return mapping.tokens / 2; }

  // By the whole block.
  __device__ void find(const SlotMapping& mapping, Range tokens) {
    const auto thread = static_cast<int>(threadIdx.x);
    const int token = tokens.begin + thread;
    int later[kAtOnce];
    load(later, mapping, tokens.end + thread);
    const int own = token < tokens.end ? mapping.number_of(token) : kEmpty;
    for (int i = thread; i < kBuckets; i += kThreads) {
      numbers_[i] = last_[i] = kEmpty;
      filter_[i] = 0;
    }
    __syncthreads();

    const unsigned bucket = own >= 0 ? insert(own) : 0;
    if (own >= 0) {
      atomicMax(&last_[bucket], token);
      atomicOr(&filter_[hash(own)], 1U << (own & 31));
    }
    __syncthreads();

#pragma unroll 1
    for (int first = tokens.end + thread; first < mapping.tokens;) {
      unsigned suspects = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        suspects |= (filter_[hash(later[i])] >> (later[i] & 31) & 1) << i;
      load(later, mapping, first + kAtOnce * kThreads);
#pragma unroll 1
      for (; suspects != 0; suspects &= suspects - 1) {
        const int other = first + (__ffs(suspects) - 1) * kThreads;
        if (other < mapping.tokens) overwrite(mapping.number_of(other), mapping.tokens);
      }
      first += kAtOnce * kThreads;
    }
    __syncthreads();
    slots_[thread] = mapping.slot(last_[bucket] == token ? own : kEmpty);
    __syncthreads();
  }

  [[nodiscard]] __device__ Slot operator[](int index) const { return slots_[index]; }

 private:
  static constexpr int kAtOnce = 8;

  __device__ static void load(int (&numbers)[kAtOnce], const SlotMapping& mapping, int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      numbers[i] = mapping.low_bits_of(min(first + i * kThreads, mapping.tokens - 1));
  }

  // Gives its bucket.
  __device__ unsigned insert(int number) {
    for (unsigned bucket = hash(number);; bucket = (bucket + 1) % kBuckets) {
      const int before = atomicCAS(&numbers_[bucket], kEmpty, number);
      if (before == kEmpty || before == number) return bucket;
    }
  }

  __device__ void overwrite(int number, int by_token) {
#pragma unroll 1
    for (unsigned bucket = hash(number); numbers_[bucket] != kEmpty;
         bucket = (bucket + 1) % kBuckets) {
      if (numbers_[bucket] == number) atomicMax(&last_[bucket], by_token);
    }
  }

  Slot slots_[kMostTokens];
  unsigned filter_[kBuckets];  // a Bloom filter, which spares nearly all tokens the table
  int numbers_[kBuckets];
  int last_[kBuckets];  // the token that keeps the slot, or a number past them all
};

}  // namespace merganser::attention::append
