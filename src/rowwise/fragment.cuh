#pragma once

#include "device/global_memory.cuh"
#include "device/warp.cuh"
#include "rowwise/share.cuh"

// A thread's share of a row in registers, and how it moves at any alignment.
namespace merganser::rowwise {

template <typename T, typename L>
struct Fragment {
  Vector<T> vectors[L::kVectors];
  T edge;

  __device__ float operator[](int i) const {
    return i == L::kEdge ? static_cast<float>(edge) : vectors[i / kVectorWidth][i % kVectorWidth];
  }

  template <typename P>
  [[nodiscard]] __device__ Fragment<T, P> of(const Share<P>& part) const {
    Fragment<T, P> fragment;
    fragment.vectors[0] = vectors[part.slot];
    if constexpr (P::kHasEdge) fragment.edge = edge;
    return fragment;
  }

  template <typename P>
  __device__ void set(const Share<P>& part, const Fragment<T, P>& fragment) {
    vectors[part.slot] = fragment.vectors[0];
    if constexpr (P::kHasEdge) edge = fragment.edge;
  }

  // The fragment whose elements are element(i), rounded to T.
  template <typename Element>
  __device__ static Fragment from(Element&& element) {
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

  // NaNs are passed over. Pairs are compared as they are packed.
  [[nodiscard]] __device__ float largest() const {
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
using Held = Fragment<typename L::Held, L>;

// How an operand lies against the vectors of an irregular row.
enum class Kind : std::uint8_t {
  anchor,  // they were aligned with it
  row,     // most often in step
  weight,  // seldom in step, and read again by other rows
};

namespace detail {

// One row of an operand whose dtype is T.
template <typename T, typename L, Kind kKind = Kind::row>
class Operand {
 public:
  __device__ Operand(const Rows& rows, const Share<L>& share)
      : share_(share), row_(rows.at<T>(share.at.outer, share.at.head)) {}

  [[nodiscard]] __device__ Fragment<T, L> load(float fill) const {
    constexpr Reuse kReuse = kKind == Kind::weight ? Reuse::often : Reuse::none;
    Fragment<T, L> fragment = in_step() ? load_aligned<kReuse>(row_, fill) : load_shifted(fill);
    if constexpr (L::kHasEdge) fragment.edge = share_.edge >= 0 ? row_[share_.edge] : T(fill);
    return fragment;
  }

  __device__ void store(const Fragment<T, L>& fragment) const {
    if (in_step()) {
      for_each_vector([&](int v, bool present, int column) {
        store_aligned_if(present, fragment.vectors[v], row_ + column);
      });
    } else {
      for_each_element([&](int v, int j, T& element) { element = T(fragment.vectors[v][j]); });
    }
    if (L::kHasEdge && share_.edge >= 0) row_[share_.edge] = fragment.edge;
  }

  __device__ void prefetch() const {
    for_each_vector([&](int, bool present, int column) { prefetch_to_l2(row_ + column, present); });
    if constexpr (L::kHasEdge) prefetch_to_l2(row_ + share_.edge, share_.edge >= 0);
  }

 private:
  // Elements from a 16-byte boundary to the start of each vector.
  [[nodiscard]] __device__ int shift(const T* row) const {
    return reinterpret_cast<std::uintptr_t>(row + share_.first) % 16 / sizeof(T);
  }

  [[nodiscard]] __device__ bool in_step() const {
    return L::kRegular || kKind == Kind::anchor || (kKind == Kind::row && shift(row_) == 0);
  }

  __device__ void for_each_vector(auto visit) const {
#pragma unroll
    for (int v = 0; v < L::kVectors; ++v) visit(v, share_.has_vector(v), share_.vector_column(v));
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

  const Share<L>& share_;
  T* row_;
};

}  // namespace detail

// Calls visit(std::type_identity<T>{}) for the dtype of an operand other than a weight. A kernel
// that holds 16-bit rows is launched only if they all have that dtype.
template <typename L, typename Visit>
__device__ void dispatch_operand(const Rows& rows, Visit&& visit) {
  if constexpr (sizeof(typename L::Held) == 2) {
    visit(std::type_identity<typename L::Held>{});
  } else {
    dispatch_float(rows.dtype, visit);
  }
}

// Elements that the thread does not have read as `fill`.
template <typename T, Kind kKind = Kind::row, typename L>
__device__ Fragment<T, L> load_as(const Rows& rows, const Share<L>& share, float fill = 0) {
  return detail::Operand<T, L, kKind>(rows, share).load(fill);
}

template <Kind kKind = Kind::row, typename L>
__device__ Held<L> load(const Rows& rows, const Share<L>& share, float fill = 0) {
  Held<L> fragment;
  dispatch_operand<L>(rows, [&]<typename T>(std::type_identity<T>) {
    fragment = load_as<T, kKind>(rows, share, fill).template as<typename L::Held>();
  });
  return fragment;
}

// Calls use(fragment) with a weight's share in its own dtype, whichever that is.
template <typename L, typename Use>
__device__ void with_weights(const Rows& rows, const Share<L>& share, Use&& use) {
  dispatch_float(rows.dtype, [&]<typename T>(std::type_identity<T>) {
    use(load_as<T, Kind::weight>(rows, share));
  });
}

template <typename T, Kind kKind = Kind::row, typename L>
__device__ void store_as(const auto& fragment, const Rows& rows, const Share<L>& share) {
  detail::Operand<T, L, kKind>(rows, share).store(fragment.template as<T>());
}

template <Kind kKind = Kind::row, typename L>
__device__ void store(const auto& fragment, const Rows& rows, const Share<L>& share) {
  dispatch_operand<L>(
      rows, [&]<typename T>(std::type_identity<T>) { store_as<T, kKind>(fragment, rows, share); });
}

// Brings a share into L2, if the operand is there. Only the size of its dtype matters.
template <Kind kKind = Kind::row, typename L>
__device__ void prefetch(const Rows& rows, const Share<L>& share) {
  if (!rows) return;
  if ((kKind == Kind::weight || sizeof(typename L::Held) == 4) && rows.dtype == DType::float32)
    return detail::Operand<float, L>(rows, share).prefetch();
  detail::Operand<bf16, L>(rows, share).prefetch();
}

// A float32 operand with one element for each row.
__device__ inline float& of_row(const Rows& rows, RowIndex at) {
  return *rows.at<float>(at.outer, at.head);
}

}  // namespace merganser::rowwise
