#include "gemm/mainloop/cpu.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "core/scalar.h"

// The loader picks the clone that the processor can run.
#ifdef __x86_64__
#define MERGANSER_WIDEST_VECTORS [[gnu::target_clones("fma", "default")]]
#else
#define MERGANSER_WIDEST_VECTORS
#endif

namespace merganser::cpu {
namespace {

using matmul::kScaleBlock;
using matmul::Matrix;

constexpr int kLanes = 8;
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// The accumulators that stay in registers: 12 of AVX's 16, or 24 of NEON's 32.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
constexpr int kTileColumns = kTileVectors * kLanes;

// A K tile has one block scale.
constexpr int kTileK = kScaleBlock;

// Adds the product of two panels to a tile of the accumulator.
MERGANSER_WIDEST_VECTORS void add_product(const float* a, const float* b, int tile_k, float* acc,
                                          std::size_t stride) {
  Vector tile[kTileRows][kTileVectors]{};
  for (int k = 0; k < tile_k; ++k, a += kTileRows, b += kTileColumns) {
#pragma GCC unroll kTileVectors
    for (int j = 0; j < kTileVectors; ++j) {
      Vector columns;
      std::memcpy(&columns, b + j * kLanes, sizeof(Vector));
#pragma GCC unroll kTileRows
      for (int i = 0; i < kTileRows; ++i) tile[i][j] += a[i] * columns;
    }
  }
#pragma GCC unroll kTileRows
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll kTileVectors
    for (int j = 0; j < kTileVectors; ++j) {
      float* const place = acc + i * stride + j * kLanes;
      Vector before;
      std::memcpy(&before, place, sizeof(Vector));
      before += tile[i][j];
      std::memcpy(place, &before, sizeof(Vector));
    }
  }
}

// One K tile of an operand in float32, as panels of [k][kWidth rows]. Rows past the last are 0.
template <int kWidth>
class Panels {
 public:
  Panels(const Matrix& operand, const Matrix& scales, int rows_per_scale, const int (&batch)[2],
         std::span<const int> rows)
      : operand_(operand),
        scales_(scales),
        rows_per_scale_(rows_per_scale),
        batch_{batch[0], batch[1]},
        rows_(rows),
        values_(count() * kWidth * kTileK) {}

  [[nodiscard]] std::size_t count() const { return ceil_div<std::size_t>(rows_.size(), kWidth); }
  float* operator[](std::size_t panel) { return &values_[panel * kWidth * kTileK]; }

  void pack(int first, int tile_k) {
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      const int row = rows_[i];
      const float scale =
          scales_ ? load(scales_, batch_[0], batch_[1], row / rows_per_scale_, first / kScaleBlock)
                  : 1;
      float* const packed = (*this)[i / kWidth] + i % kWidth;
      for (int k = 0; k < tile_k; ++k)
        packed[k * kWidth] = scale * load(operand_, batch_[0], batch_[1], row, first + k);
    }
  }

  void pack(int first, int tile_k, const RowReader& read) {
    float values[kTileK];
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      read(rows_[i], first, std::span(values, tile_k));
      float* const packed = (*this)[i / kWidth] + i % kWidth;
      for (int k = 0; k < tile_k; ++k) packed[k * kWidth] = values[k];
    }
  }

 private:
  Matrix operand_;
  Matrix scales_;
  int rows_per_scale_;
  int batch_[2];
  std::span<const int> rows_;
  std::vector<float> values_;
};

}  // namespace

Accumulator::Accumulator(const matmul::Product& p, const Block& block, const RowReader& read_b) {
  Panels<kTileRows> a(p.a, p.a_block_scale, 1, block.batch, block.rows);
  Panels<kTileColumns> b(p.b, p.b_block_scale, kScaleBlock, block.batch, block.columns);
  stride_ = b.count() * kTileColumns;
  values_.resize(a.count() * kTileRows * stride_);
  for (int first = 0; first < p.k; first += kTileK) {
    const int tile_k = std::min(kTileK, p.k - first);
    a.pack(first, tile_k);
    read_b ? b.pack(first, tile_k, read_b) : b.pack(first, tile_k);
    for (std::size_t j = 0; j < b.count(); ++j) {
      for (std::size_t i = 0; i < a.count(); ++i)
        add_product(a[i], b[j], tile_k, &values_[i * kTileRows * stride_ + j * kTileColumns],
                    stride_);
    }
  }
}

}  // namespace merganser::cpu
