#pragma once

#include "device/global_memory.cuh"
#include "device/warp.cuh"
#include "rowwise/common/thread_slice.cuh"

// A thread's slice of a row in registers, with loads and stores at any alignment.
namespace merganser::rowwise {

template <typename T, typename L>
struct Fragment {
  Vector<T> vectors[L::kVectors];
  T edge;

  __device__ float operator[](int i) const {
    return i == L::kEdge ? static_cast<float>(edge) : vectors[i / kVectorWidth][i % kVectorWidth];
  }

  template <typename P>
  [[nodiscard]] __device__ Fragment<T, P> get(const ThreadSlice<P>& part) const {
    Fragment<T, P> fragment;
    fragment.vectors[0] = vectors[part.vector_index];
    if constexpr (P::kHasEdge) fragment.edge = edge;
    return fragment;
  }

  template <typename P>
  __device__ void set(const ThreadSlice<P>& part, const Fragment<T, P>& fragment) {
    vectors[part.vector_index] = fragment.vectors[0];
    if constexpr (P::kHasEdge) edge = fragment.edge;
  }

  // The fragment whose elements are element(i), rounded to T.
  template <typename Function>
  __device__ static Fragment from(Function&& element) {
    Fragment fragment;
#pragma unroll
    for (int v = 0; v < L::kVectors; ++v)
      fragment.vectors[v] = Vector<T>::from([&](int j) { return element(v * kVectorWidth + j); });
    if constexpr (L::kHasEdge) fragment.edge = T(element(L::kEdge));
    return fragment;
  }

  template <typename U>
  [[nodiscard]] __device__ Fragment<U, L> as() const {
    if constexpr (std::is_same_v<T, U>) {
      return *this;
    } else {
      return Fragment<U, L>::from([&](int i) { return (*this)[i]; });
    }
  }

  // NaNs are ignored. Pairs are compared as they are packed.
  [[nodiscard]] __device__ float max() const {
    Pair<T> pair = vectors[0].pairs[0];
#pragma unroll
    for (int i = 1; i < L::kVectors * 4; ++i)
      pair = larger_pair<T>(pair, vectors[i / 4].pairs[i % 4]);
    const float2 both = unpack<T>(pair);
    const float value = fmaxf(both.x, both.y);
    return L::kHasEdge ? fmaxf(value, static_cast<float>(edge)) : value;
  }

  // Makes later code unpack the elements again, rather than keep their floats in twice the
  // registers. ptxas sees through empty assembly, but cannot know that the grid is flat.
  __device__ void pin() {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < L::kVectors * 4; ++i) vectors[i / 4].pairs[i % 4] ^= blockIdx.z;
    }
  }
};

template <typename L>
using Floats = Fragment<float, L>;
template <typename L>
using Elements = Fragment<typename L::Element, L>;

// How an operand is aligned with the vectors of an irregular row.
enum class Access : std::uint8_t {
  anchor,  // always: their columns were chosen for it
  row,     // usually
  weight,  // seldom; other rows read it again
};

namespace detail {

// One row of an operand whose dtype is T.
template <typename T, typename L, Access kAccess = Access::row>
class Operand {
 public:
  __device__ Operand(const Rows& rows, const ThreadSlice<L>& slice)
      : slice_(slice), row_(rows.at<T>(slice.at.outer, slice.at.head)) {}

  [[nodiscard]] __device__ Fragment<T, L> load(float fill) const {
    constexpr Reuse kReuse = kAccess == Access::weight ? Reuse::often : Reuse::none;
    Fragment<T, L> fragment = is_aligned() ? load_aligned<kReuse>(row_, fill) : load_shifted(fill);
    if constexpr (L::kHasEdge) fragment.edge = slice_.edge >= 0 ? row_[slice_.edge] : T(fill);
    return fragment;
  }

  __device__ void store(const Fragment<T, L>& fragment) const {
    if (is_aligned()) {
      for_each_vector([&](int v, bool present, int column) {
        store_aligned_if(present, fragment.vectors[v], row_ + column);
      });
    } else {
      for_each_element([&](int v, int j, T& element) { element = T(fragment.vectors[v][j]); });
    }
    if (L::kHasEdge && slice_.edge >= 0) row_[slice_.edge] = fragment.edge;
  }

  __device__ void prefetch() const {
    for_each_vector([&](int, bool present, int column) { prefetch_to_l2(row_ + column, present); });
    if constexpr (L::kHasEdge) prefetch_to_l2(row_ + slice_.edge, slice_.edge >= 0);
  }

 private:
  // Elements from a 16-byte boundary to the start of each vector.
  [[nodiscard]] __device__ int shift(const T* row) const {
    return reinterpret_cast<std::uintptr_t>(row + slice_.first) % 16 / sizeof(T);
  }

  [[nodiscard]] __device__ bool is_aligned() const {
    return L::kRegular || kAccess == Access::anchor || (kAccess == Access::row && shift(row_) == 0);
  }

  __device__ void for_each_vector(auto visit) const {
#pragma unroll
    for (int v = 0; v < L::kVectors; ++v) visit(v, slice_.has_vector(v), slice_.vector_column(v));
  }

  __device__ void for_each_element(auto visit) const {
    for_each_vector([&](int v, bool present, int column) {
      if (!present) return;
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) visit(v, j, (row_ + column)[j]);
    });
  }

  template <Reuse kReuse>
  [[nodiscard]] __device__ Fragment<T, L> load_aligned(const T* row, float fill) const {
    auto fragment = Fragment<T, L>::from([&](int) { return fill; });
    for_each_vector([&](int v, bool present, int column) {
      load_aligned_if<kReuse>(present, fragment.vectors[v], row + column);
    });
    return fragment;
  }

  [[nodiscard]] __device__ Fragment<T, L> load_shifted(float fill) const {
    auto fragment = Fragment<T, L>::from([&](int) { return fill; });
    if constexpr (sizeof(T) == 2) {
      const T* last = row_ + kVectorWidth - 1;
      const auto low = load_aligned<Reuse::often>(row_ - shift(row_), fill);
      const auto high = load_aligned<Reuse::often>(last - shift(last), fill);
#pragma unroll
      for (int v = 0; v < L::kVectors; ++v)
        fragment.vectors[v] = straddle(low.vectors[v], high.vectors[v], shift(row_));
    } else {
      for_each_element([&](int v, int j, const float& element) {
        float2& pair = fragment.vectors[v].pairs[j / 2];
        (j % 2 == 0 ? pair.x : pair.y) = element;
      });
    }
    return fragment;
  }

  const ThreadSlice<L>& slice_;
  T* row_;
};

}  // namespace detail

// Calls visit(std::type_identity<T>{}) for the dtype of an operand other than a weight. A kernel
// that holds 16-bit rows is launched only if they all have that dtype.
template <typename L, typename Visit>
__device__ void dispatch_operand(const Rows& rows, Visit&& visit) {
  if constexpr (sizeof(typename L::Element) == 2) {
    visit(std::type_identity<typename L::Element>{});
  } else {
    dispatch_float(rows.dtype, visit);
  }
}

// Elements that the thread does not have read as `fill`.
template <typename T, Access kAccess = Access::row, typename L>
__device__ Fragment<T, L> load_as(const Rows& rows, const ThreadSlice<L>& slice, float fill = 0) {
  return detail::Operand<T, L, kAccess>(rows, slice).load(fill);
}

template <Access kAccess = Access::row, typename L>
__device__ Elements<L> load(const Rows& rows, const ThreadSlice<L>& slice, float fill = 0) {
  Elements<L> fragment;
  dispatch_operand<L>(rows, [&]<typename T>(std::type_identity<T>) {
    fragment = load_as<T, kAccess>(rows, slice, fill).template as<typename L::Element>();
  });
  return fragment;
}

// Calls use(fragment) with a weight's slice in its own dtype, whichever that is.
template <typename L, typename Use>
__device__ void with_weights(const Rows& rows, const ThreadSlice<L>& slice, Use&& use) {
  dispatch_float(rows.dtype, [&]<typename T>(std::type_identity<T>) {
    use(load_as<T, Access::weight>(rows, slice));
  });
}

template <typename T, Access kAccess = Access::row, typename L>
__device__ void store_as(const auto& fragment, const Rows& rows, const ThreadSlice<L>& slice) {
  detail::Operand<T, L, kAccess>(rows, slice).store(fragment.template as<T>());
}

template <Access kAccess = Access::row, typename L>
__device__ void store(const auto& fragment, const Rows& rows, const ThreadSlice<L>& slice) {
  dispatch_operand<L>(rows, [&]<typename T>(std::type_identity<T>) {
    store_as<T, kAccess>(fragment, rows, slice);
  });
}

// Prefetches a slice into L2, if the operand is present. Only the size of its dtype matters.
template <Access kAccess = Access::row, typename L>
__device__ void prefetch(const Rows& rows, const ThreadSlice<L>& slice) {
  if (!rows) return;
  if ((kAccess == Access::weight || sizeof(typename L::Element) == 4) &&
      rows.dtype == DType::float32)
    return detail::Operand<float, L>(rows, slice).prefetch();
  detail::Operand<bf16, L>(rows, slice).prefetch();
}

// A float32 operand with one element for each row.
__device__ inline float& row_scalar(const Rows& rows, RowIndex at) {
  return *rows.at<float>(at.outer, at.head);
}

}  // namespace merganser::rowwise
