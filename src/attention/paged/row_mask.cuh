#pragma once

#include "attention/common/logits.cuh"
#include "attention/paged/scheduler.h"

// From a split's scores to what its softmax takes.
namespace merganser::attention::paged {

// A scale that only the device knows is applied to the scores, so that the softmax keeps its unit
// among the kernel's constants.
template <int kFragments>
__device__ __forceinline__ void apply_device_scale(device::AccFragment (&scores)[kFragments],
                                                   const Problem& problem) {
  if (problem.k_scale.on_device != nullptr) [[unlikely]]
    scale_scores(scores, problem.k_scale.value());
}

// By the whole warp. The scores of a MissingKey are NaN in every row.
template <int kFragments>
__device__ __forceinline__ bool may_lack_keys(const device::AccFragment (&scores)[kFragments]) {
  return __any_sync(device::kAllLanes, isnan(largest_positive(scores, 0))) != 0;
}

// For OnlineSoftmax::finish, of a warp's 16 rows. Those of a split tile are left to combine_splits.
__device__ inline RowValues sinks_of(const Problem& problem, const KvSplit& work, int first_row) {
  if (!work.request.valid) return {{NAN, NAN}};
  if (!work.whole() || !problem.has_sinks(work.request)) return {{-INFINITY, -INFINITY}};
  const auto sink = [&](int half) {
    const int head = work.token_head(problem, first_row + device::fragment_row(half)).head;
    return device::load_float(problem.sinks, head);
  };
  return {{sink(0), sink(1)}};
}

// The keys that a warp's 16 rows of a split see. Rows past the tile's last see what that one does.
class RowMask {
 public:
  __device__ RowMask(const Problem& problem, const KvSplit& work, int first_row)
      : first_row_(first_row) {
    const auto visible = [&](int row) {
      const int own = work.first_row + min(first_row + row, work.rows - 1);
      const auto query = static_cast<int>(problem.by_group.quotient(own));
      return problem.visible(work.request, query, query) & work.keys;
    };
    of_all_ = visible(0) & visible(device::kFragmentSize - 1);
    own_[0] = visible(device::fragment_row(0));
    own_[1] = visible(device::fragment_row(1));
  }

  [[nodiscard]] __device__ Range seen_by_all() const { return of_all_; }

  [[nodiscard]] __device__ bool sees_all(int first_key, int keys) const {
    return of_all_.begin <= first_key && first_key + keys <= of_all_.end;
  }

  // The tests nest so that the usual cases take one jump, for each costs cold code a miss.
  template <int kFragments>
  __device__ __forceinline__ void to_logits(device::AccFragment (&scores)[kFragments],
                                            const Problem& problem, const KvSplit& work,
                                            int first_key) const {
    const Scoring scoring = problem.scoring();
    const bool has_nan = may_lack_keys(scores);
    const bool is_rare = has_nan || !scoring.is_plain();
    const bool is_masked = !sees_all(first_key, kFragments * device::kFragmentSize);
    if (!is_rare && !is_masked) return;
    if (is_rare) [[unlikely]] {
      if (!scoring.is_plain()) scale_scores(scores, scoring.scale);
      apply_score(scores, scoring.score, [&](int half, int offset) {
        const int row = min(first_row_ + device::fragment_row(half), work.rows - 1);
        const auto [token, head] = work.token_head(problem, row);
        const int own = work.request.position(token - work.request.first_token);
        return ScoreIndex{head, first_key + device::fragment_column(0) + offset - own};
      });
      if (has_nan) hide_absent_keys(scores, problem, work, first_key);
    }
    if (is_masked) keep_ranges(scores, own_, first_key);
  }

 private:
  // Masks the keys of negative pages. Those of pages past the cache stay NaN.
  template <int kFragments>
  __device__ __forceinline__ static void hide_absent_keys(device::AccFragment (&logits)[kFragments],
                                                          const Problem& problem,
                                                          const KvSplit& work, int first_key) {
    // A bit for each of a lane's elements, which come two in every eight columns.
    unsigned absent = 0;
#pragma unroll 1
    for (int first = 0; first < kFragments * device::kFragmentSize; first += kWarpSize) {
      const int key = first_key + first + device::lane_index();
      const bool none =
          work.keys.contains(key) && problem.page_of(work.request.index, key) == kNoPage;
      const unsigned columns = __ballot_sync(device::kAllLanes, none) >> device::fragment_column(0);
      absent |= (columns & 0x03030303) << first / kWarpSize * 2;
    }
    transform_elements(logits, [&](float x, int, int offset) {
      return (absent & 1U << (offset % kWarpSize + offset / kWarpSize * 2)) != 0 ? -INFINITY : x;
    });
  }

  int first_row_;
  Range own_[2];  // of each of the lane's rows
  Range of_all_;
};

}  // namespace merganser::attention::paged
