#pragma once

#include "delta/kda/chunk.cuh"
#include "device/sm80/mma.cuh"

namespace merganser::delta::kda {

// The three tiles of a lower-triangular 32 x 32 matrix.
struct Triangle {
  AccFragment upper;
  AccFragment corner;
  AccFragment lower;
};

// The two diagonal tiles side by side. The padding spreads rows over the banks.
struct InversionScratch {
  float rows[kFragmentSize][2 * kFragmentSize + 4];
};

// The UT transform, by one warp: writes the transpose of (I + L)^-1, reading only what lies below
// L's diagonal. `scratch` may overlap the result.
//
// The diagonal tiles are inverted by substitution in float32. A power series would be shorter,
// but its terms grow without bound when keys repeat.
__device__ inline void invert_unit_triangle(const Triangle& l, InversionScratch& scratch,
                                            TransposedTokenMatrix result) {
#pragma unroll
  for (int quarter = 0; quarter < 3; ++quarter) {
    const int half = quarter == 0 ? 0 : 1;
    const int slot = quarter == 2 ? 2 : 0;
    float* pair = &scratch.rows[fragment_row(half)][fragment_column(slot)];
    *reinterpret_cast<float2*>(pair) = {l.upper(half, slot), l.upper(half, slot + 1)};
    *reinterpret_cast<float2*>(pair + kFragmentSize) = {l.lower(half, slot),
                                                        l.lower(half, slot + 1)};
  }
  __syncwarp();

  // Each lane solves for one column of one tile.
  const int lane = lane_index();
  const int first = lane / kFragmentSize * kFragmentSize;
  float column[kFragmentSize];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const float4 row = *reinterpret_cast<const float4*>(&scratch.rows[i][first + j]);
      sum -= row.x * column[j];
      if (j + 1 < i) sum -= row.y * column[j + 1];
      if (j + 2 < i) sum -= row.z * column[j + 2];
      if (j + 3 < i) sum -= row.w * column[j + 3];
    }
    column[i] = i == lane % kFragmentSize ? 1.0F : sum;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) scratch.rows[i][lane] = column[i];
  __syncwarp();

  // The corner of the inverse is -X_lower L_corner X_upper, formed here as its transpose.
  const AccFragment upper_transposed = AccFragment::from(
      [&](int half, int slot) { return scratch.rows[fragment_column(slot)][fragment_row(half)]; });
  const AccFragment minus_lower = AccFragment::from([&](int half, int slot) {
    return -scratch.rows[fragment_row(half)][kFragmentSize + fragment_column(slot)];
  });
  __syncwarp();
  AccFragment partial{};
  mma_tf32(partial, round_for_tf32(upper_transposed), round_for_tf32(l.corner));
  AccFragment corner{};
  mma_tf32(corner, round_for_tf32(partial), round_for_tf32(minus_lower));

#pragma unroll
  for (int i = 0; i < kFragmentSize; i += 8) {
    *reinterpret_cast<uint4*>(result.at(lane, first + i)) = {
        pack<bf16>(column[i], column[i + 1]), pack<bf16>(column[i + 2], column[i + 3]),
        pack<bf16>(column[i + 4], column[i + 5]), pack<bf16>(column[i + 6], column[i + 7])};
  }
  stmatrix(OperandFragment<bf16>{}, result.lane_address(kFragmentSize, 0));
  stmatrix(pack<bf16>(corner), result.lane_address(0, kFragmentSize));
}

}  // namespace merganser::delta::kda
