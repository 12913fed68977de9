#pragma once

#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/paged/row_mask.cuh"
#include "attention/paged/sm80/config.cuh"
#include "attention/paged/sm80/operands.cuh"
#include "device/sm80/mma.cuh"

namespace merganser::attention::paged::sm80 {

// A tile of at most 16 rows, as in decoding, would busy only one row group. So all take those rows,
// and split every block's keys.
__device__ inline bool row_groups_split_keys(const KvSplit& work) {
  return work.rows <= kFragmentSize;
}

// A warp's part in its row group's attention to one split.
template <typename C>
class RowGroupWarp {
  using T = C::T;
  using Cache = Operands<T, C::kFloat8>;
  using AccFragment = device::AccFragment;

 public:
  __device__ RowGroupWarp(const Problem& problem, const KvSplit& work, C::SharedStorage& storage)
      : problem_(problem),
        work_(work),
        storage_(storage),
        row_group_(device::warp_index() / C::kRowGroupWarps),
        rank_(device::warp_index() % C::kRowGroupWarps),
        splits_keys_(C::kShort || row_groups_split_keys(work)),
        idle_(!C::kShort && first_row() >= work.rows),
        mask_(problem, work, first_row()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row() + device::fragment_row(half), work.rows - 1);
      const auto [token, query_head] = work.token_head(problem, row);
      const int first = rank_ * C::kKeyFragments * kFragmentSize;
      const T* query = problem.q.at<T>(work.request.batch, token, query_head) + first;
      const int channels = problem.key_size - first;
#pragma unroll
      for (int t = 0; t < C::kKeyFragments; ++t)
        Cache::load_query(queries_[t], half, query + t * kFragmentSize,
                          channels - t * kFragmentSize);
    }
  }

  __device__ void attend_to_block(std::uint32_t stage, int first_key) {
    if (splits_keys_) {
      attend<1>(stage + row_group_ * kFragmentSize * C::kPitch,
                first_key + row_group_ * kFragmentSize);
    } else if (!idle_) {
      attend<C::kRowGroups>(stage, first_key);
    }
  }

  __device__ void store_results() {
    if (idle_) return;
    const auto result = softmax_.finish(problem_.unit, work_.request.valid ? -INFINITY : NAN);
    const float scale = problem_.v_scale.value() * Cache::kScale;
    scale_rows(acc_, {{result.factors.x[0] * scale, result.factors.x[1] * scale}});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_group_ * kFragmentSize + device::fragment_row(half);
      float* values = &storage_.results[row].values[rank_ * C::kValueFragments * kFragmentSize];
#pragma unroll
      for (int t = 0; t < C::kValueFragments; ++t)
        Cache::store_acc(acc_[t], half, values + t * kFragmentSize);
      if (rank_ == 0 && device::fragment_column(0) == 0)
        storage_.results[row].stats = {softmax_.row_max(half), result.total.x[half]};
    }
  }

 private:
  static constexpr int kFragmentBytes = kFragmentSize * C::kElementBytes;

  [[nodiscard]] __device__ int first_row() const {
    return splits_keys_ ? 0 : row_group_ * kFragmentSize;
  }

  // To kFragments times 16 keys.
  template <int kFragments>
  __device__ __forceinline__ void attend(std::uint32_t keys, int first_key) {
    const int lane = device::lane_index();
    keys += lane % kFragmentSize * C::kPitch + lane / kFragmentSize * 16;
    AccFragment scores[kFragments]{};
    multiply(typename Cache::KeyConversion(), [&](auto& conversion) {
      mma_qk(scores, keys + rank_ * C::kKeyFragments * kFragmentBytes, conversion);
    });
    if constexpr (C::kRowGroupWarps > 1) reduce_scores(scores);

    apply_device_scale(scores, problem_);
    mask_.to_logits(scores, problem_, work_, first_key);
    const RowValues factors = softmax_.update(scores, problem_.unit);
    // After the first few blocks, a row's maximum seldom moves.
    if (__any_sync(device::kAllLanes, factors.x[0] != 1 || factors.x[1] != 1))
      scale_rows(acc_, factors);
    multiply(typename Cache::ValueConversion(), [&](auto& conversion) {
      mma_pv(scores, keys + C::kValueOffset + rank_ * C::kValueFragments * kFragmentBytes,
             conversion);
    });
  }

  // `product(conversion)` adds a product with the cache to its accumulators.
  __device__ __forceinline__ static void multiply(auto conversion, auto&& product) {
    product(conversion);
    if constexpr (C::kFloat8) {
      OnlyNans nans;
      if (conversion.met_nan()) [[unlikely]]
        product(nans);
    }
  }

  template <int kFragments>
  __device__ __forceinline__ void mma_qk(AccFragment (&scores)[kFragments], std::uint32_t keys,
                                         auto& conversion) const {
#pragma unroll
    for (int c = 0; c < C::kKeyFragments; c += Cache::kFragmentsPerLoad) {
#pragma unroll
      for (int k = 0; k < kFragments; ++k) {
        device::OperandFragment<T> fragments[Cache::kFragmentsPerLoad];
        Cache::load_keys(fragments, keys + k * kFragmentSize * C::kPitch + c * kFragmentBytes,
                         conversion);
#pragma unroll
        for (int i = 0; i < Cache::kFragmentsPerLoad; ++i)
          device::mma(scores[k], queries_[c + i], fragments[i]);
      }
    }
  }

  // Every warp adds in the same order, and so gets the same probs.
  template <int kFragments>
  __device__ __forceinline__ void reduce_scores(AccFragment (&scores)[kFragments]) {
    const auto buffer = [&](int rank, int i) -> float4& {
      const int warp = row_group_ * C::kRowGroupWarps + rank;
      return storage_
          .reduce_buffer[(warp * 2 * C::kRowGroups + i) * kWarpSize + device::lane_index()];
    };
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const float* x = &scores[i / 2].x[i % 2 * 4];
      buffer(rank_, i) = {x[0], x[1], x[2], x[3]};
    }
    // Constant ids, for a kernel that computes one is given all sixteen barriers.
    static_assert(C::kRowGroups == 2);
    if (row_group_ == 0) {
      device::named_barrier_sync(1, C::kRowGroupWarps * kWarpSize);
    } else {
      device::named_barrier_sync(2, C::kRowGroupWarps * kWarpSize);
    }
#pragma unroll
    for (int k = 0; k < kFragments; ++k) {
#pragma unroll
      for (int rank = 0; rank < C::kRowGroupWarps; ++rank) {
        const float4 a = buffer(rank, 2 * k);
        const float4 b = buffer(rank, 2 * k + 1);
        const AccFragment partial{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        scores[k] = rank == 0 ? partial : scores[k] + partial;
      }
    }
  }

  template <int kFragments>
  __device__ __forceinline__ void mma_pv(const AccFragment (&probs)[kFragments],
                                         std::uint32_t values, auto& conversion) {
#pragma unroll
    for (int k = 0; k < kFragments; ++k) {
      const auto packed = Cache::pack_probs(probs[k]);
#pragma unroll
      for (int c = 0; c < C::kValueFragments; c += Cache::kFragmentsPerLoad) {
        device::OperandFragment<T> fragments[Cache::kFragmentsPerLoad];
        Cache::load_values(fragments, values + k * kFragmentSize * C::kPitch + c * kFragmentBytes,
                           conversion);
#pragma unroll
        for (int i = 0; i < Cache::kFragmentsPerLoad; ++i)
          device::mma(acc_[c + i], packed, fragments[i]);
      }
    }
  }

  const Problem& problem_;
  const KvSplit& work_;
  C::SharedStorage& storage_;
  int row_group_;
  int rank_;
  bool splits_keys_;
  bool idle_;
  RowMask mask_;
  device::OperandFragment<T> queries_[C::kKeyFragments];
  AccFragment acc_[C::kValueFragments]{};
  OnlineSoftmax softmax_;
};

}  // namespace merganser::attention::paged::sm80
