#pragma once

#include "device/global_memory.cuh"
#include "gemm/epilogue/activations.cuh"
#include "gemm/epilogue/strip.cuh"

// What epilogues are composed of.
namespace merganser::matmul {

// The elements between prefetches: a line of float32.
inline constexpr int kPrefetchStep = 32;

// Brings an area of a matrix into L2.
__device__ inline void prefetch(const Matrix& matrix, const Place& area) {
  const int lane = device::lane_index();
  const int row = min(lane / 2, area.rows - 1);
#pragma unroll 1
  for (int column = lane % 2 * kPrefetchStep; column < area.columns; column += 2 * kPrefetchStep)
    device::prefetch_to_l2(area.address_in(matrix, row, column));
}

// Brings an area's entries of a vector, if there is one, into L1.
__device__ inline void prefetch_vector(const Matrix& vector, const Place& area) {
  const int lane = device::lane_index();
  if (vector && area.columns > 0)
    device::prefetch_to_l1(
        area.address_in(vector, min(lane, area.rows - 1), min(lane * 8, area.columns - 1)));
}

__device__ inline void prefetch(const Affine& affine, const Place& area) {
  prefetch_vector(affine.bias, area);
  prefetch_vector(affine.column_scale, area);
  prefetch_vector(affine.row_scale, area);
  if (affine.c) prefetch(affine.c, area);
}

// Calls change(value, strip, index) for each of the lane's values.
template <typename Change>
__device__ void for_each(Patch& patch, Change&& change) {
#pragma unroll
  for (int strip = 0; strip < 2; ++strip)
    Strip::for_each([&](Strip::Index i) { change(patch.strips[strip][i], strip, i); });
}

// Calls change(value, entry) with the vector's entry for each value's column.
template <typename Change>
__device__ void with_columns(Patch& patch, const Matrix& vector, Change&& change) {
  const ColumnValues loaded[] = {{vector, patch.places[0]}, {vector, patch.places[1]}};
  const Strip entries[] = {loaded[0].spread(), loaded[1].spread()};
  for_each(patch,
           [&](float& value, int strip, Strip::Index i) { change(value, entries[strip][i]); });
}

template <typename Io>
__device__ void apply(const Affine& affine, Patch& patch, Io& io) {
  if (affine.alpha != 1)
    for_each(patch, [&](float& value, int, Strip::Index) { value *= affine.alpha; });
  if (affine.row_scale) {
    const RowValues scale(affine.row_scale, patch.places[0]);
    for_each(patch, [&](float& value, int, Strip::Index i) { value *= scale[i]; });
  }
  if (affine.column_scale)
    with_columns(patch, affine.column_scale, [](float& value, float scale) { value *= scale; });
  if (affine.c) {
    Strip c[2];
    io.read(affine.c, c, patch.places);
    for_each(patch,
             [&](float& value, int strip, Strip::Index i) { value += affine.beta * c[strip][i]; });
  }
  if (affine.bias)
    with_columns(patch, affine.bias, [](float& value, float bias) { value += bias; });
}

__device__ inline void activate(Activation activation, Patch& patch) {
  with_function<false>(activation, [&](auto function) {
    for_each(patch, [&](float& value, int, Strip::Index) { value = function.gate(value).value; });
  });
}

// Columns that are interleaved put a gate and its up side by side in one lane. Taken apart, they
// make two strips in "pair order", where slot s of lane q holds column 4 s + q. These go between
// the three forms.
namespace pairs {

__device__ inline void split(Strip (&strips)[2]) {
  const auto member = [&](int which) {
    return Strip::from(
        [&](Strip::Index i) { return strips[i.slot / 4][{i.half, i.slot % 4 * 2 + which}]; });
  };
  const Strip gates = member(0);
  strips[1] = member(1);
  strips[0] = gates;
}

__device__ inline void join(Strip (&strips)[2]) {
  const auto part = [&](int which) {
    return Strip::from(
        [&](Strip::Index i) { return strips[i.slot % 2][{i.half, 4 * which + i.slot / 2}]; });
  };
  const Strip first = part(0);
  strips[1] = part(1);
  strips[0] = first;
}

// Within each eight columns, lane q gives one of its two values to each of two shuffles, and takes
// one from each: from the lanes `source` and source ^ 1, or ^ 2.
__device__ inline Strip exchanged(const Strip& strip, bool gives_second, int source, int other,
                                  bool takes_second) {
  Strip result;
  Strip::for_each([&](Strip::Index i) {
    if (i.slot % 2 != 0) return;
    const Strip::Index next{i.half, i.slot + 1};
    const float one =
        __shfl_sync(device::kAllLanes, gives_second ? strip[next] : strip[i], source, 4);
    const float two =
        __shfl_sync(device::kAllLanes, gives_second ? strip[i] : strip[next], source ^ other, 4);
    result[i] = takes_second ? two : one;
    result[next] = takes_second ? one : two;
  });
  return result;
}

__device__ inline Strip to_usual_order(const Strip& strip) {
  const int q = device::lane_index() % 4;
  return exchanged(strip, q % 2 != 0, q % 2 * 2 + q / 2, 1, q >= 2);
}

__device__ inline Strip to_pair_order(const Strip& strip) {
  const int q = device::lane_index() % 4;
  return exchanged(strip, q >= 2, q % 2 * 2 + q / 2, 2, q % 2 != 0);
}

}  // namespace pairs

}  // namespace merganser::matmul
