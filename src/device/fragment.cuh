#pragma once

#include <cstdint>

#include "device/convert.cuh"
#include "device/warp.cuh"

// A 16 x 16 matrix spread over a warp, in the layout that mma and wgmma use for accumulators and
// for left operands. A lane holds rows {r, r + 8} and columns {c, c + 1, c + 8, c + 9}, where
// r = lane / 4 and c = 2 (lane % 4). Its two rows are "halves" and its four columns are "slots".
namespace merganser::device {

inline constexpr int kFragmentSize = 16;

__device__ inline int fragment_row(int half) { return lane_index() / 4 + 8 * half; }
__device__ constexpr int slot_offset(int slot) { return slot % 2 + 8 * (slot / 2); }
__device__ inline int fragment_column(int slot) {
  return 2 * (lane_index() % 4) + slot_offset(slot);
}

// Where to keep the value for `column` so that a lane finds its four in one 16-byte load.
__device__ constexpr int slot_order(int column) {
  return (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2);
}

// One value for each of a lane's columns.
struct Columns {
  float x[4];

  // `values` holds 16 columns in slot_order.
  __device__ static std::uint32_t lane_address(const float* values) {
    return shared_address(values + lane_index() % 4 * 4);
  }
  __device__ static Columns load(std::uint32_t address) {
    const float4 mine = *shared_pointer<const float4>(address);
    return {{mine.x, mine.y, mine.z, mine.w}};
  }
  __device__ static Columns load(const float* values) { return load(lane_address(values)); }

  __device__ Columns operator*(float factor) const {
    return {{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}};
  }
};

struct AccFragment {
  float x[8];

  __device__ float& operator()(int half, int slot) { return x[index(half, slot)]; }
  __device__ float operator()(int half, int slot) const { return x[index(half, slot)]; }

  // The fragment whose elements are element(half, slot).
  template <typename Element>
  __device__ static AccFragment from(Element&& element) {
    AccFragment fragment;
#pragma unroll
    for (int i = 0; i < 8; ++i) fragment(i / 4, i % 4) = element(i / 4, i % 4);
    return fragment;
  }

 private:
  __device__ static constexpr int index(int half, int slot) {
    return 4 * (slot / 2) + 2 * half + slot % 2;
  }
};

__device__ inline AccFragment operator+(const AccFragment& a, const AccFragment& b) {
  return AccFragment::from([&](int half, int slot) { return a(half, slot) + b(half, slot); });
}
__device__ inline AccFragment operator-(const AccFragment& a, const AccFragment& b) {
  return AccFragment::from([&](int half, int slot) { return a(half, slot) - b(half, slot); });
}
__device__ inline AccFragment operator*(const AccFragment& a, const AccFragment& b) {
  return AccFragment::from([&](int half, int slot) { return a(half, slot) * b(half, slot); });
}
__device__ inline AccFragment operator*(const AccFragment& a, const Columns& factor) {
  return AccFragment::from([&](int half, int slot) { return a(half, slot) * factor.x[slot]; });
}

// The diagonal entry in this lane's row.
__device__ inline float diagonal(const AccFragment& fragment, int half) {
  const int row = fragment_row(0);
  const float candidate = row % 2 == 0 ? fragment(half, 2 * half) : fragment(half, 2 * half + 1);
  return __shfl_sync(kAllLanes, candidate, row / 2, 4);
}

// An AccFragment of 16-bit elements. Register i is the 8 x 8 quarter at row 8 (i % 2), column 8 (i
// / 2).
template <typename T>
struct OperandFragment {
  std::uint32_t x[4];
};

template <typename T>
__device__ OperandFragment<T> pack(const AccFragment& fragment) {
  OperandFragment<T> packed;
#pragma unroll
  for (int i = 0; i < 4; ++i) packed.x[i] = pack<T>(fragment.x[2 * i], fragment.x[2 * i + 1]);
  return packed;
}

template <typename T>
__device__ AccFragment unpack(const OperandFragment<T>& packed) {
  AccFragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(packed.x[i]);
    fragment.x[2 * i] = pair.x;
    fragment.x[2 * i + 1] = pair.y;
  }
  return fragment;
}

template <typename T>
__device__ OperandFragment<T> transposed(const OperandFragment<T>& fragment) {
  OperandFragment<T> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(result.x[i])
                 : "r"(fragment.x[i % 2 * 2 + i / 2]));
  }
  return result;
}

// Stops the compiler from moving work on a fragment across this point.
template <typename T>
__device__ void pin(OperandFragment<T>& fragment) {
#pragma unroll
  for (auto& pair : fragment.x) pin(pair);
}

__device__ inline void pin(AccFragment& fragment) {
#pragma unroll
  for (auto& element : fragment.x) asm volatile("" : "+f"(element)::"memory");
}

// Exact, short of underflow, when `factor` is a power of two.
__device__ inline OperandFragment<bf16> operator*(OperandFragment<bf16> fragment, float factor) {
#pragma unroll
  for (auto& pair : fragment.x) {
    auto& halves = reinterpret_cast<__nv_bfloat162&>(pair);
    halves = __hmul2(halves, __float2bfloat162_rn(factor));
  }
  return fragment;
}

}  // namespace merganser::device
