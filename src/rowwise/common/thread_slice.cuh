#pragma once

#include "core/variant.h"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "rowwise/common/config.h"

// Which elements of a row belong to a thread.
namespace merganser::rowwise {

using namespace device;

// What a row kernel knows of its RowConfig at compile time.
template <typename ElementType, int kVectorCount, bool kIsRegular, Tier kKernelTier,
          bool kWithEdge = !kIsRegular>
struct Layout {
  using Element = ElementType;
  static constexpr int kVectors = kVectorCount;
  static constexpr bool kRegular = kIsRegular;
  static constexpr Tier kTier = kKernelTier;

  // A thread's elements are those of its vectors, and then one from the ends of an irregular row.
  static constexpr bool kHasEdge = kWithEdge;
  static constexpr int kEdge = kVectors * kVectorWidth;
  static constexpr int kElements = kEdge + (kHasEdge ? 1 : 0);

  // The most general kernel alone has the code for rows that it cannot hold at once.
  static constexpr bool kMultiPass = sizeof(Element) == 4 && kVectors > 1 && !kRegular;
  // Where instruction issue is the limit, a call with no options gets a branch-free path.
  static constexpr bool kHasPlainPaths = sizeof(Element) == 2 && kVectors > 1;

  template <bool kLast>
  using Part = Layout<Element, 1, kRegular, kTier, kLast && kHasEdge>;
};

template <typename T, typename L>
struct Fragment;

// The row that a group works on.
struct GroupRow {
  RowIndex at;
  int columns;       // 0 for a group that has no row, but still takes part in reductions
  int misalignment;  // elements from an aligned address to the row's start

  [[nodiscard]] __device__ bool exists() const { return columns > 0; }
};

// A row is a body of whole vectors between two short ends, which a regular row lacks. So no vector
// is ever partly there, and a thread starts all its loads at once.
template <typename L>
struct ThreadSlice {
  // The ends are at least this long. An operand that is not aligned with the body is read as the
  // aligned vectors around it, and those then lie within the row.
  static constexpr int kMargin = L::kRegular ? 0 : kVectorWidth - 1;

  RowIndex at;
  int first;  // column of the first vector
  int step;   // columns from one vector to the next
  int body_begin;
  int body_columns;
  int edge;              // column of the element from the ends, or -1
  int vector_index = 0;  // in a part: which of the thread's vectors it is

  [[nodiscard]] __device__ int vector_column(int vector) const { return first + vector * step; }
  [[nodiscard]] __device__ bool has_vector(int vector) const {
    return static_cast<unsigned>(vector_column(vector) - body_begin) <
           static_cast<unsigned>(body_columns);
  }

  [[nodiscard]] __device__ bool has(int element) const {
    return element == L::kEdge ? edge >= 0 : has_vector(element / kVectorWidth);
  }
  [[nodiscard]] __device__ bool has_column(int column) const {
    bool found = L::kHasEdge && column == edge;
#pragma unroll
    for (int v = 0; v < L::kVectors; ++v)
      found |= has_vector(v) && static_cast<unsigned>(column - vector_column(v)) < kVectorWidth;
    return found;
  }
  // Meaningful only for an element that the thread has.
  [[nodiscard]] __device__ bool is_column(int element, int column) const {
    if (element == L::kEdge) return column == edge;
    return column - vector_column(element / kVectorWidth) == element % kVectorWidth;
  }

  [[nodiscard]] __device__ ThreadSlice in_row(RowIndex other) const {
    return {other, first, step, body_begin, body_columns, edge, vector_index};
  }

  // The row must have this one's misalignment, or not exist.
  [[nodiscard]] __device__ ThreadSlice in_row(const GroupRow& row) const {
    return {row.at,
            first,
            step,
            body_begin,
            row.exists() ? body_columns : 0,
            row.exists() ? edge : -1,
            vector_index};
  }

  // Addresses are cheap to recompute, and would fill the registers if they were hoisted.
  __device__ void pin() {
    device::pin(at.outer);
    device::pin(at.head);
  }

  __device__ static void for_each(auto&& visit) {
#pragma unroll
    for (int element = 0; element < L::kElements; ++element) visit(element);
  }

  // The float32 fragment whose elements are element(i).
  __device__ static auto map(auto&& element) { return Fragment<float, L>::from(element); }

  // Calls visit(part) for each vector, as a slice of its own; the last has the edge too. Work with
  // run-time options goes by parts, or the floats that its branches pass on would not fit.
  __device__ void for_each_part(auto&& visit) const {
#pragma unroll
    for (int v = 0; v < L::kVectors - 1; ++v) visit(part<false>(v));
    visit(part<true>(L::kVectors - 1));
  }

  template <bool kLast>
  [[nodiscard]] __device__ ThreadSlice<typename L::template Part<kLast>> part(int vector) const {
    return {at, vector_column(vector), step, body_begin, body_columns, edge, vector};
  }
};

}  // namespace merganser::rowwise
