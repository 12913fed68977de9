#pragma once

#include <cstdint>

#include "device/fragment.cuh"

// Warp-level MMA, sm_80 and later. All compute acc += a b^T.
namespace merganser::device {

template <typename T>
__device__ void mma(AccFragment& acc, const OperandFragment<T>& a, const OperandFragment<T>& b) {
#define MERGANSER_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[n]), "r"(b.x[n + 2]))
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float* d = &acc.x[4 * n];
    if constexpr (std::is_same_v<T, bf16>) {
      MERGANSER_MMA("bf16");
    } else {
      MERGANSER_MMA("f16");
    }
  }
#undef MERGANSER_MMA
}

// mma_tf32 drops the low 13 bits of its operands. After this, that rounds them to nearest.
// It costs a third of cvt.rna, which must guard infinities.
__device__ inline AccFragment round_for_tf32(const AccFragment& fragment) {
  return AccFragment::from([&](int half, int slot) {
    return __uint_as_float(__float_as_uint(fragment(half, slot)) + 0x1000);
  });
}

// The instruction numbers a lane's columns differently, but alike in a and b, so the sum is right.
__device__ inline void mma_tf32(AccFragment& acc, const AccFragment& a, const AccFragment& b) {
  const auto bits = [](float value) { return __float_as_uint(value); };
#pragma unroll
  for (int slot = 0; slot < 4; slot += 2) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float* d = &acc.x[4 * n];
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(bits(a(0, slot))), "r"(bits(a(1, slot))), "r"(bits(a(0, slot + 1))),
            "r"(bits(a(1, slot + 1))), "r"(bits(b(n, slot))), "r"(bits(b(n, slot + 1))));
    }
  }
}

// Float32 accuracy from three TF32 products.
__device__ inline void mma_fp32(AccFragment& acc, const AccFragment& a, const AccFragment& b) {
  const auto low_bits = [](const AccFragment& fragment) {
    return fragment - AccFragment::from([&](int half, int slot) {
             return __uint_as_float(__float_as_uint(fragment(half, slot)) & ~0x1fffU);
           });
  };
  // Tensor cores truncate as they accumulate, so long sums are kept outside them.
  AccFragment product{};
  mma_tf32(product, low_bits(a), b);
  mma_tf32(product, a, low_bits(b));
  mma_tf32(product, a, b);
  acc = acc + product;
}

}  // namespace merganser::device
