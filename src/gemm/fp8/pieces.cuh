#pragma once

#include "device/math.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "gemm/fp8/quantize.h"
#include "gemm/fp8/quantizer.h"

// A thread of the quantiser holds a few pieces of rows, each of which becomes 16 bytes.
namespace merganser::fp8 {

inline constexpr int kPieceColumns = 2 * kVectorWidth;
inline constexpr int kPieces = 4;

// Where a piece starts.
struct Spot {
  int batch;
  int row;
  int column;
  int columns;  // how many are left in its row; 0 or less if it lies outside
};

// What lies outside x counts as zero.
template <typename T>
class Pieces {
 public:
  // spot_of(i) gives each piece's Spot.
  template <typename SpotOf>
  __device__ void load(const QuantizeProblem& p, SpotOf&& spot_of) {
    const bool aligned = p.x.rows_aligned(16);
    bool complete = true;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Spot at = spots_[i] = spot_of(i);
      const bool whole = aligned && at.columns >= kPieceColumns;
      complete = complete && (whole || at.columns <= 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        vectors_[i][half] = {};
        // The two halves share their sectors, which L1 must keep between them.
        device::load_aligned_if<device::Reuse::often>(
            whole, vectors_[i][half], p.x.at<T>(at.batch, at.row, at.column) + half * kVectorWidth);
      }
    }
    if (complete) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (!aligned || spots_[i].columns < kPieceColumns) load_elements(p.x, i);
    }
  }

  [[nodiscard]] __device__ const Spot& spot(int i) const { return spots_[i]; }

  // As magnitude_bits.
  [[nodiscard]] __device__ std::uint32_t largest(int i) const {
    float least = 0;
#pragma unroll
    for (int j = 0; j < kPieceColumns; ++j)
      least = device::min_keeping_nan(least, -fabsf(element(i, j)));
    return magnitude_bits(least);
  }
  [[nodiscard]] __device__ std::uint32_t largest() const {
    std::uint32_t result = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) result = max(result, largest(i));
    return result;
  }

  __device__ void store(const QuantizeProblem& p, int i, const Quantizer& quantizer) const {
    const Spot& at = spots_[i];
    if (at.columns <= 0) return;
    const auto word = [&](int j) {
      return quantizer.values(element(i, j), element(i, j + 1), element(i, j + 2),
                              element(i, j + 3));
    };
    uint4 bytes{word(0), word(4), word(8), word(12)};
    auto* to = p.values.at<std::uint8_t>(at.batch, at.row, at.column);
    if (at.columns >= kPieceColumns && p.values.rows_aligned(16)) {
      *reinterpret_cast<uint4*>(to) = bytes;
      return;
    }
#pragma unroll 1
    for (int j = 0; j < min(at.columns, kPieceColumns); ++j, to += p.values.stride[2]) {
      *to = bytes.x;
      bytes = {__funnelshift_r(bytes.x, bytes.y, 8), __funnelshift_r(bytes.y, bytes.z, 8),
               __funnelshift_r(bytes.z, bytes.w, 8), bytes.w >> 8};
    }
  }

 private:
  [[nodiscard]] __device__ float element(int i, int j) const {
    return vectors_[i][j / kVectorWidth][j % kVectorWidth];
  }

  __device__ void load_elements(const View<3>& x, int i) {
    const Spot& at = spots_[i];
    const T* from = x.at<T>(at.batch, at.row, at.column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      vectors_[i][half] = device::Vector<T>::from([&](int j) {
        const int column = half * kVectorWidth + j;
        return column < at.columns ? static_cast<float>(from[column * x.stride[2]]) : 0.0F;
      });
    }
  }

  Spot spots_[kPieces];
  device::Vector<T> vectors_[kPieces][2];
};

}  // namespace merganser::fp8
