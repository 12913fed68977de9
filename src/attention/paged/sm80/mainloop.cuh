#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/paged/gather.cuh"
#include "attention/paged/latent_gather.cuh"
#include "attention/paged/sm80/row_group.cuh"

// A thread block's attention to one split, on mma.sync.
namespace merganser::attention::paged::sm80 {

// Copies a split's blocks to shared memory, with zeros for every key outside the split.
template <typename C>
class KvLoader {
 public:
  __device__ KvLoader(const Problem& problem, const KvSplit& work)
      : problem_(problem), kv_(problem, work, first_key() + own_key(problem)) {}

  __device__ void start_next_block(std::uint32_t stage) {
    if constexpr (C::kLatent) {
      Latents::request(problem_, own_rows(stage), kv_);
    } else {
      const KeyRows rows = kv_.next(C::kElementBytes);
      copy(stage, rows.key, problem_.key_size);
      copy(stage + C::kValueOffset, rows.value, problem_.value_size);
    }
  }

  // Once this thread's copies have landed.
  __device__ void finish_block(std::uint32_t stage) const {
    if constexpr (C::kLatent) {
      if (Latents::is_float8(problem_)) Latents::widen(problem_, own_rows(stage));
    }
  }

 private:
  static constexpr int kWarpKeys = C::kKeys / C::kWarps;
  static constexpr SmemLayout kLayout{C::kPitch};
  using Latents = LatentGather<typename C::T, kWarpKeys, kLayout>;

  __device__ static int first_key() {
    return static_cast<int>(threadIdx.x / kWarpSize) * kWarpKeys;
  }

  __device__ static int own_key(const Problem& problem) {
    if constexpr (C::kLatent) return Latents::own_row(problem);
    return lookup_row<kWarpKeys, C::kRowBytes>();
  }

  __device__ static std::uint32_t own_rows(std::uint32_t matrix) {
    return matrix + first_key() * C::kPitch;
  }

  __device__ static void copy(std::uint32_t matrix, std::uint64_t own_row, int size) {
    gather_rows<kWarpKeys, C::kRowBytes, kLayout>(own_rows(matrix), own_row,
                                                  size * C::kElementBytes);
  }

  const Problem& problem_;
  PagedKvIterator<C::kKeys, C::kLatent> kv_;
};

// Leaves each row group's results in `storage`, after which a barrier is due. It calls meanwhile()
// while the first blocks are on their way.
template <typename C>
__device__ __forceinline__ void attend_to_split(const Problem& problem, const KvSplit& work,
                                                typename C::SharedStorage& storage,
                                                auto meanwhile) {
  const std::uint32_t stages = device::shared_address(storage.stages);
  const Range blocks = work.blocks;
  KvLoader<C> loader(problem, work);
  RowGroupWarp<C> warp(problem, work, storage);
  const auto refill = [&](int stage, int block) {
    if (block < blocks.end) loader.start_next_block(stages + stage * C::kStageBytes);
    device::cp_async::commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < C::kStages; ++stage) refill(stage, blocks.begin + stage);
  meanwhile();

  // A stage is refilled as soon as it has been used, so that nearly all are always in flight.
#pragma unroll 1
  for (int block = blocks.begin, stage = 0; block < blocks.end; ++block) {
    device::cp_async::wait<C::kStages - 1>();
    loader.finish_block(stages + stage * C::kStageBytes);
    __syncthreads();
    warp.attend_to_block(stages + stage * C::kStageBytes, block * C::kKeys);
    __syncthreads();
    refill(stage, block + C::kStages);
    stage = stage + 1 == C::kStages ? 0 : stage + 1;
  }
  warp.store_results();
}

// The problem as attend_to_split takes it.
template <typename C>
Problem prepared(Problem problem) {
  problem.set_scale(problem.scale * Operands<typename C::T, C::kFloat8>::kScale);
  return with_missing_key(problem);
}

// Calls visit(Config{}) with the one for a call of paged_attention.
template <bool kShort>
void dispatch_config(const Problem& problem, auto visit) {
  const auto by_size = [&]<typename T, bool kFloat8>() {
    const int size = std::max(problem.key_size, problem.value_size);
    if (size <= 64) return visit(Config<T, kFloat8, 64, kShort>{});
    if (size <= 128) return visit(Config<T, kFloat8, 128, kShort>{});
    visit(Config<T, kFloat8, kMaxHeadSize, kShort>{});
  };
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    if (problem.k_cache.dtype == DType::float8_e4m3fn)
      return by_size.template operator()<T, true>();
    by_size.template operator()<T, false>();
  });
}

}  // namespace merganser::attention::paged::sm80
