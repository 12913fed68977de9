#pragma once

#include <utility>

#include "delta/kda/chunk.cuh"
#include "delta/kda_backward/problem.h"
#include "device/math.cuh"

// A warp's 16 channels of a chunk, as two tiles whose columns are tokens. A lane's two rows stand
// for neighbouring channels, so that they move as a pair.
namespace merganser::delta::kda_backward::sm80 {

// A lane has eight tokens: token i is slot i % 4 of tile i / 4.
inline constexpr int kLaneTokens = 8;

// Which of the chunk's tokens that is.
__device__ inline int lane_token(int i) { return i / 4 * kFragmentSize + fragment_column(i % 4); }

struct alignas(16) TokenFragments {
  AccFragment fragments[kTokenTiles];

  __device__ float& operator()(int half, int token) {
    return fragments[token / 4](half, token % 4);
  }
  __device__ float operator()(int half, int token) const {
    return fragments[token / 4](half, token % 4);
  }

  __device__ static void for_each(auto&& visit) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneTokens; ++i) visit(i % 2, i / 2);
  }

  __device__ static TokenFragments from(auto&& element) {
    TokenFragments result;
    for_each([&](int half, int token) { result(half, token) = element(half, token); });
    return result;
  }

  // Of the whole warp's, and at least zero.
  [[nodiscard]] __device__ float largest() const {
    float own = 0;
    for_each([&](int half, int token) { own = fmaxf(own, (*this)(half, token)); });
    return __int_as_float(__reduce_max_sync(kAllLanes, __float_as_int(own)));
  }

  [[nodiscard]] __device__ TokenFragments at_most(float limit) const {
    return from([&](int half, int token) { return min_keeping_nan((*this)(half, token), limit); });
  }
};

// The same as they lie in memory.
template <typename T>
struct alignas(16) TokenPairs {
  Pair<T> pairs[kLaneTokens];

  __device__ float operator()(int half, int token) const {
    const float2 both = unpack<T>(pairs[token]);
    return half == 0 ? both.x : both.y;
  }
};

// Whether a lane's token lies within the first `count` of the chunk.
__device__ inline bool has_token(int token, int count) {
  return fragment_column(0) < count - (token / 4 * kFragmentSize + slot_offset(token % 4));
}

// A lane's pair of channels in one operand of [B, T, H, size].
template <typename T>
class PairOperand {
 public:
  __device__ PairOperand(const View<4>& view, TokenRange rest, int head, int channel, int size)
      : view_(view),
        first_(view.at<T>(rest.batch, rest.begin + fragment_column(0), head, channel)),
        tokens_(channel < size ? rest.length : 0),
        has_second_(channel + 1 < size),
        paired_(size % 2 == 0 && view.rows_aligned(sizeof(Pair<T>))) {}

  // What does not exist reads as `fill`.
  [[nodiscard]] __device__ TokenPairs<T> load(float fill = 0) const {
    TokenPairs<T> loaded;
#pragma unroll
    for (Pair<T>& pair : loaded.pairs) pair = pair_of<T>(fill, fill);
    if (paired_) {
      for_each_token([&](int i, T* row) { loaded.pairs[i] = *reinterpret_cast<Pair<T>*>(row); });
    } else {
      for_each_token([&](int i, T* row) {
        loaded.pairs[i] =
            pair_of<T>(row[0], has_second_ ? static_cast<float>(row[view_.stride[3]]) : fill);
      });
    }
    return loaded;
  }

  __device__ void store(const TokenFragments& values) const {
    if (paired_) {
      for_each_token([&](int i, T* row) {
        *reinterpret_cast<Pair<T>*>(row) = pair_of<T>(values(0, i), values(1, i));
      });
    } else {
      for_each_token([&](int i, T* row) {
        row[0] = T(values(0, i));
        if (has_second_) row[view_.stride[3]] = T(values(1, i));
      });
    }
  }

 private:
  __device__ void for_each_token(auto visit) const {
    T* row = first_;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (has_token(i, tokens_)) visit(i, row);
      row += (i % 2 == 0 ? 1 : 7) * view_.stride[1];
    }
  }

  const View<4>& view_;
  T* first_;
  int tokens_;
  bool has_second_;
  bool paired_;
};

// The same for the common case, in a third of the instructions: nothing is missing from the chunk,
// and the operand passes fits_whole_pairs.
template <typename T>
class WholePairOperand {
 public:
  __device__ WholePairOperand(const View<4>& view, TokenRange rest, int head, int channel,
                              int /*size*/)
      : row_bytes_(static_cast<unsigned>(view.stride[1] * sizeof(T))),
        first_(reinterpret_cast<char*>(view.at<T>(rest.batch, rest.begin, head) + channel) +
               std::uint64_t{row_bytes_} * static_cast<unsigned>(fragment_column(0))) {}

  [[nodiscard]] __device__ TokenPairs<T> load(float /*fill*/ = 0) const {
    TokenPairs<T> loaded;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) loaded.pairs[i] = pair(i);
    return loaded;
  }

  __device__ void store(const TokenFragments& values) const {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) pair(i) = pair_of<T>(values(0, i), values(1, i));
  }

 private:
  [[nodiscard]] __device__ Pair<T>& pair(int i) const {
    const unsigned row = i / 4 * kFragmentSize + slot_offset(i % 4);
    return *reinterpret_cast<Pair<T>*>(first_ + std::uint64_t{row_bytes_} * row);
  }

  unsigned row_bytes_;
  char* first_;
};

inline bool fits_whole_pairs(const View<4>& view) {
  const int bytes = size_of(view.dtype);
  return view.rows_aligned(2 * bytes) && std::in_range<unsigned>(view.stride[1] * bytes);
}

// One number for each of a chunk's tokens, spread over a warp: the lanes of tile row i hold their
// token i.
struct PerToken {
  float own;

  // Which of the chunk's tokens `own` belongs to.
  __device__ static int token() { return lane_token(fragment_row(0)); }

  // By the whole warp: the number of this lane's token i.
  __device__ float operator[](int i) const {
    return __shfl_sync(kAllLanes, own, i * 4 + lane_index() % 4);
  }

  // The sums over all 16 rows. At each step, a lane hands half of its tokens to another.
  __device__ static PerToken sum_rows(auto&& element) {
    float sums[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) sums[i] = element(0, i) + element(1, i);
#pragma unroll
    for (int kept = kLaneTokens / 2; kept > 0; kept /= 2) {
      const bool upper = (fragment_row(0) & kept) != 0;
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        sums[i] = (upper ? sums[i + kept] : sums[i]) +
                  __shfl_xor_sync(kAllLanes, upper ? sums[i] : sums[i + kept], 4 * kept);
      }
    }
    return {sums[0]};
  }
};

// Replaces one row of a tile by its running sums, from its first column or from its last, on top of
// `before`. Returns the last of them.
template <bool kFromLast>
__device__ float scan_row(AccFragment& tile, int half, float before = 0) {
  const int place = kFromLast ? 3 - lane_index() % 4 : lane_index() % 4;
  const auto from_earlier = [](float x, int distance) {
    return kFromLast ? __shfl_down_sync(kAllLanes, x, distance, 4)
                     : __shfl_up_sync(kAllLanes, x, distance, 4);
  };
#pragma unroll
  for (int group = 0; group < 2; ++group) {
    float& first = tile(half, kFromLast ? 3 - 2 * group : 2 * group);
    float& second = tile(half, kFromLast ? 2 - 2 * group : 2 * group + 1);
    float through = first + second;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const float earlier = from_earlier(through, distance);
      if (place >= distance) through += earlier;
    }
    first = before + (through - second);
    second = before + through;
    before += __shfl_sync(kAllLanes, through, kFromLast ? 0 : 3, 4);
  }
  return before;
}

}  // namespace merganser::delta::kda_backward::sm80
