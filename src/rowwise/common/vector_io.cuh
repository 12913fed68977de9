#pragma once

#include <type_traits>

#include "device/vector.cuh"

// Vectors that start at the same columns in every operand, for kernels that combine many rows.
namespace merganser::rowwise {

// Regular rows are aligned, consist of whole vectors, and have the dtype T. Any others are moved
// element by element, and held in float32.
//
// Each function takes a vector's first column, the row's length, and then the row's indices. What
// lies past the end reads as zero, so a length of 0 stands for a row that is not there.
template <typename T, bool kRegular>
struct VectorIo {
  using Element = T;
  using Vector = device::Vector<T>;
  using Floats = device::Vector<float>;

  template <device::Reuse kReuse = device::Reuse::none, int kRank>
  __device__ static Vector load(const View<kRank>& view, int column, int columns, auto... row) {
    if constexpr (kRegular) {
      Vector vector{};
      device::load_aligned_if<kReuse>(column < columns, vector,
                                      view.template at<T>(row...) + column);
      return vector;
    } else {
      return Vector::from([&](int i) {
        return column + i < columns ? device::load_float(view, row..., column + i) : 0.0F;
      });
    }
  }

  // Of an operand that is known to be float32.
  template <int kRank>
  __device__ static Floats load_floats(const View<kRank>& view, int column, int columns,
                                       auto... row) {
    return VectorIo<float, kRegular>::load(view, column, columns, row...);
  }

  // Of an operand with a dtype of its own.
  __device__ static Floats load_weights(const View<1>& view, int column, int columns) {
    if constexpr (kRegular) {
      Floats weights;
      device::dispatch_float(view.dtype, [&]<typename U>(std::type_identity<U>) {
        const auto own =
            VectorIo<U, true>::template load<device::Reuse::often>(view, column, columns);
        weights = Floats::from([&](int i) { return own[i]; });
      });
      return weights;
    } else {
      return load(view, column, columns);
    }
  }

  template <int kRank>
  __device__ static void prefetch(const View<kRank>& view, int column, int columns, auto... row) {
    if constexpr (kRegular)
      device::prefetch_to_l2(view.template at<T>(row...) + column, column < columns);
  }

  template <int kRank>
  __device__ static void store(const Vector& vector, const View<kRank>& view, int column,
                               int columns, auto... row) {
    if constexpr (kRegular) {
      device::store_aligned_if(column < columns, vector, view.template at<T>(row...) + column);
    } else {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        if (column + i < columns) device::store_float(vector[i], view, row..., column + i);
      }
    }
  }

  template <int kRank>
  __device__ static void store_floats(const Floats& floats, const View<kRank>& view, int column,
                                      int columns, auto... row) {
    VectorIo<float, kRegular>::store(floats, view, column, columns, row...);
  }

  // As an operand of this dtype would hold it.
  __device__ static Vector rounded(Vector vector, DType dtype) {
    if constexpr (!kRegular) {
      device::dispatch_float(dtype, [&]<typename U>(std::type_identity<U>) {
        const auto narrow = device::Vector<U>::from([&](int i) { return vector[i]; });
        vector = Vector::from([&](int i) { return narrow[i]; });
      });
    }
    return vector;
  }
};

template <typename A, typename B>
__device__ float add_products(float sum, const device::Vector<A>& a, const device::Vector<B>& b) {
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// Absent operands are ignored.
bool are_regular(int columns, const auto&... views) {
  return columns % kVectorWidth == 0 && ((!views || views.rows_aligned(16)) && ...);
}

// Calls visit(VectorIo{}).
template <typename Visit>
void dispatch_io(DType dtype, bool regular, Visit&& visit) {
  if (!regular) return visit(VectorIo<float, false>{});
  if (dtype == DType::float32) return visit(VectorIo<float, true>{});
  device::dispatch_16_bit(dtype,
                          [&]<typename T>(std::type_identity<T>) { visit(VectorIo<T, true>{}); });
}

}  // namespace merganser::rowwise
