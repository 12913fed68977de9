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

// Calls change(value, strip, index) for each of the lane's values.
template <int kStrips, typename Change>
__device__ __forceinline__ void for_each(WarpAccumulator<kStrips>& acc, Change&& change) {
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
    Strip::for_each([&](Strip::Index i) { change(acc.strips[strip][i], strip, i); });
}

// What an Affine reads from its vectors for an accumulator.
template <int kStrips>
struct AffineEntries {
  RowEntries row_scale;
  ColumnEntries<kStrips> column_scale;
  ColumnEntries<kStrips> bias;

  __device__ void load(const Affine& affine, const WarpAccumulator<kStrips>& under) {
    if (affine.row_scale) row_scale.load(affine.row_scale, under.places[0]);
    if (affine.column_scale) column_scale.load(affine.column_scale, under);
    if (affine.bias) bias.load(affine.bias, under);
  }
};

template <int kStrips, typename Io>
__device__ __forceinline__ void apply(const Affine& affine, const AffineEntries<kStrips>& entries,
                                      WarpAccumulator<kStrips>& acc, Io& io) {
  if (affine.row_scale || affine.alpha != 1) {
    float factors[] = {affine.alpha, affine.alpha};
    if (affine.row_scale) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        factors[half] *=
            device::bits_to_float(entries.row_scale.bits[half], affine.row_scale.dtype);
    }
    for_each(acc, [&](float& value, int, Strip::Index i) { value *= factors[i.half]; });
  }
  if (affine.column_scale)
    io.with_columns(acc, entries.column_scale, affine.column_scale.dtype,
                    [](float& value, float scale) { value *= scale; });
  if (affine.bias)
    io.with_columns(acc, entries.bias, affine.bias.dtype,
                    [](float& value, float bias) { value += bias; });
  if (affine.c) {
    io.read(affine.c, acc, [&](int strip, const Strip& c) {
      Strip::for_each([&](Strip::Index i) { acc.strips[strip][i] += affine.beta * c[i]; });
    });
  }
}

template <int kStrips, typename Io>
__device__ __forceinline__ void apply(const Affine& affine, WarpAccumulator<kStrips>& acc, Io& io) {
  AffineEntries<kStrips> entries{};
  entries.load(affine, acc);
  apply(affine, entries, acc, io);
}

template <int kStrips>
__device__ __forceinline__ void activate(Activation activation, WarpAccumulator<kStrips>& acc) {
  with_function<false>(activation, [&](auto function) {
    for_each(acc, [&](float& value, int, Strip::Index) { value = function.gate(value).value; });
  });
}

// Columns that are interleaved put a gate and its up side by side in one lane. Taken apart, they
// make strips in "pair order", where slot s of lane q holds column 4 s + q.
namespace pairs {

// The gate (0) or the up (1) behind an element of a strip of outputs.
template <int kStrips>
__device__ float member(const Strip (&strips)[kStrips], int output, Strip::Index i, int which) {
  return strips[2 * output + i.slot / 4][{i.half, i.slot % 4 * 2 + which}];
}

__device__ inline void split(Strip (&strips)[2]) {
  const Strip gates = Strip::from([&](Strip::Index i) { return member(strips, 0, i, 0); });
  strips[1] = Strip::from([&](Strip::Index i) { return member(strips, 0, i, 1); });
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

// Calls change(gate, up) for each of the lane's pairs.
template <int kStrips, typename Change>
__device__ __forceinline__ void for_each_pair(GateLayout layout, WarpAccumulator<kStrips>& acc,
                                              Change&& change) {
  constexpr int kHalf = kStrips / 2;
  if (layout == GateLayout::concat) {
    for_each(acc, [&](float& value, int strip, Strip::Index i) {
      if (strip < kHalf) change(value, acc.strips[kHalf + strip][i]);
    });
  } else {
    for_each(acc, [&](float& value, int strip, Strip::Index i) {
      if (i.slot % 2 == 0) change(value, acc.strips[strip][{i.half, i.slot + 1}]);
    });
  }
}

// The outputs of an accumulator of gates and ups.
template <int kStrips>
__device__ __forceinline__ WarpAccumulator<kStrips / 2> gated(Activation activation,
                                                              GateLayout layout,
                                                              const WarpAccumulator<kStrips>& acc) {
  constexpr int kHalf = kStrips / 2;
  WarpAccumulator<kHalf> result;
  // Each layout has its own code: rearranging the accumulator first would take twice its registers.
  const auto compute = [&](auto member) {
    with_function<true>(activation, [&](auto function) {
      for_each(result, [&](float& value, int strip, Strip::Index i) {
        value = function.gate(member(strip, i, 0)).value * function.up(member(strip, i, 1)).value;
      });
    });
  };
  Place area = acc.places[0];
  if (layout == GateLayout::concat) {
    compute(
        [&](int strip, Strip::Index i, int which) { return acc.strips[which * kHalf + strip][i]; });
  } else {
    compute([&](int strip, Strip::Index i, int which) {
      return pairs::member(acc.strips, strip, i, which);
    });
#pragma unroll
    for (Strip& strip : result.strips) strip = pairs::to_usual_order(strip);
    area.column /= 2;
    area.columns = (area.columns + max(acc.places[1].columns, 0)) / 2;
  }
  result.cover(area);
  return result;
}

}  // namespace merganser::matmul
