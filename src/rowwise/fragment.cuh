#pragma once

#include "device/global_memory.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "rowwise/teams.h"

// A thread's share of a row, and how it moves at any alignment.
namespace merganser::rowwise {

using namespace device;

// Vector i holds columns [column(i), column(i) + 8), of which those in [0, columns) exist.
// With kRegular, every operand's rows are aligned and consist of whole vectors.
template <bool kRegular>
struct Share {
  static constexpr bool kIsRegular = kRegular;

  int first;
  int step;
  int columns;

  [[nodiscard]] __device__ int column(int i) const { return first + i * step; }
  [[nodiscard]] __device__ bool has(int i, int element) const {
    return static_cast<unsigned>(column(i) + (kRegular ? 0 : element)) <
           static_cast<unsigned>(columns);
  }
  [[nodiscard]] __device__ bool whole(int i) const { return has(i, 0) && has(i, kVectorWidth - 1); }
  [[nodiscard]] __device__ bool empty(int i) const { return count(i) == 0; }
  [[nodiscard]] __device__ int count(int i) const {
    if constexpr (kRegular) return whole(i) ? kVectorWidth : 0;
    return max(min(column(i) + kVectorWidth, columns) - max(column(i), 0), 0);
  }
  [[nodiscard]] __device__ Share from(int i) const { return {column(i), step, columns}; }
};

namespace detail {

// One row of an operand whose dtype is Stored.
template <typename Stored>
struct RowPointer {
  Stored* row;
  std::int64_t stride;
  bool aligned;

  __device__ RowPointer(const Rows& rows, RowIndex at, auto share)
      : row(rows.at<Stored>(at.outer, at.head)),
        stride(rows.stride[2]),
        aligned(share.kIsRegular ||
                (stride == 1 && reinterpret_cast<std::uintptr_t>(row + share.first) % 16 == 0)) {}

  // At the ends of a row, or out of step with the operand that the vectors are aligned to.
  __device__ Vector<Stored> load_irregular(auto share, float fill) const {
    if constexpr (sizeof(Stored) == 2) {
      if (stride == 1 && share.first >= kVectorWidth &&
          share.first + 2 * kVectorWidth <= share.columns) {
        return load_shifted(row + share.first);
      }
    }
    const Stored* element = row + share.first * stride;
    Stored elements[kVectorWidth];
#pragma unroll
    for (int j = 0; j < kVectorWidth; ++j, element += stride)
      elements[j] = share.has(0, j) ? *element : Stored(fill);
    return Vector<Stored>::from([&](int j) { return static_cast<float>(elements[j]); });
  }
};

// A kernel that holds 16-bit rows is launched only if they all have that dtype.
template <typename Held, typename Visit>
__device__ void dispatch_stored(DType dtype, Visit&& visit) {
  if constexpr (sizeof(Held) == 2) {
    visit(std::type_identity<Held>{});
  } else {
    dispatch_float(dtype, visit);
  }
}

}  // namespace detail

template <typename Held, int kVectors>
struct Fragment {
  static constexpr int kCount = kVectors;
  Vector<Held> vectors[kVectors];

  __device__ Vector<Held>& operator[](int i) { return vectors[i]; }
  __device__ const Vector<Held>& operator[](int i) const { return vectors[i]; }

  // Calls visit(vector, element) for each element.
  template <typename Visit>
  __device__ void for_each(Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kVectors * kVectorWidth; ++i) visit(i / kVectorWidth, i % kVectorWidth);
  }

  // After a reduction: unpack again, rather than have kept the floats in twice the registers.
  __device__ void pin() {
    if constexpr (sizeof(Held) == 2) {
#pragma unroll
      for (int i = 0; i < kVectors * 4; ++i) device::pin(vectors[i / 4].pairs[i % 4]);
    }
  }

  // Columns that do not exist read as `fill`.
  template <Reuse kReuse = Reuse::none>
  __device__ void load(const Rows& rows, RowIndex at, auto share, float fill = 0) {
    detail::dispatch_stored<Held>(rows.dtype, [&]<typename Stored>(std::type_identity<Stored>) {
      const detail::RowPointer<Stored> pointer(rows, at, share);
      // All regular loads start before anything waits for one.
      Vector<Stored> loaded[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        loaded[i] = Vector<Stored>::from([&](int) { return fill; });
        if (pointer.aligned && share.whole(i))
          loaded[i] = load_aligned<kReuse>(pointer.row + share.column(i));
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (!(pointer.aligned && share.whole(i)) && !share.empty(i))
          loaded[i] = pointer.load_irregular(share.from(i), fill);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i] = loaded[i].template as<Held>();
    });
  }
};

// Brings a team's share of a row into L2. Two neighbouring threads share each 32-byte sector.
template <int kVectors>
__device__ void prefetch_share(const Rows& rows, RowIndex at, auto share) {
  const int bytes = size_of(rows.dtype);
  const char* row = static_cast<const char*>(rows.data) + rows.offset(at.outer, at.head) * bytes;
#pragma unroll
  for (int i = 0; i < kVectors; i += 2) {
    const int vector = i + static_cast<int>(threadIdx.x % 2);
    if (vector < kVectors && share.has(vector, 0) && rows.stride[2] == 1) {
      prefetch_to_l2(row + std::int64_t{share.column(vector)} * bytes);
    }
  }
}

// The first vector of a share.
template <typename Held, Reuse kReuse = Reuse::none>
__device__ Vector<Held> load_vector(const Rows& rows, RowIndex at, auto share) {
  Fragment<Held, 1> fragment;
  fragment.template load<kReuse>(rows, at, share);
  return fragment[0];
}

// Likewise for a weight or bias, which may have any dtype.
__device__ Vector<float> load_weights(const Rows& rows, RowIndex at, auto share) {
  return load_vector<float, Reuse::often>(rows, at, share);
}

template <typename Held>
__device__ void store_vector(const Vector<Held>& vector, const Rows& rows, RowIndex at,
                             auto share) {
  detail::dispatch_stored<Held>(rows.dtype, [&]<typename Stored>(std::type_identity<Stored>) {
    const detail::RowPointer<Stored> pointer(rows, at, share);
    if (pointer.aligned && share.whole(0)) {
      store_aligned(vector.template as<Stored>(), pointer.row + share.first);
    } else if (!share.empty(0)) {
      Stored* element = pointer.row + share.first * pointer.stride;
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j, element += pointer.stride) {
        if (share.has(0, j)) *element = Stored(vector[j]);
      }
    }
  });
}

}  // namespace merganser::rowwise
