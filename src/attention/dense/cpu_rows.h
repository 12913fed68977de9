#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"

// Heads' vectors in float32, padded with zeros so that the CPU tier's loops take whole registers.
namespace merganser::attention::dense::cpu_tier {

inline constexpr int kLanes = 4;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

struct Chunk {
  Lanes low{}, high{};

  static constexpr int kSize = 2 * kLanes;
};

using Row = std::span<const Chunk>;

inline float dot(Row a, Row b) {
  Chunk sums;
  for (std::size_t i = 0; i < a.size(); ++i) {
    sums.low += a[i].low * b[i].low;
    sums.high += a[i].high * b[i].high;
  }
  const Lanes sum = sums.low + sums.high;
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// A weighted sum of rows.
class RowSum {
 public:
  explicit RowSum(int size) : size_(size), chunks_(ceil_div(size, Chunk::kSize)) {}

  void add(float weight, Row row) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      chunks_[i].low += weight * row[i].low;
      chunks_[i].high += weight * row[i].high;
    }
  }

  void store(float factor, const View<4>& to, int batch, int token, int head) const {
    for (int i = 0; i < size_; ++i) {
      const Chunk& chunk = chunks_[i / Chunk::kSize];
      const Lanes& lanes = i % Chunk::kSize < kLanes ? chunk.low : chunk.high;
      cpu::store(factor * lanes[i % kLanes], to, batch, token, head, i);
    }
  }

 private:
  int size_;
  std::vector<Chunk> chunks_;
};

// A copy of a [B, T, H, size] operand, in which each head's tokens are neighbours.
class Heads {
 public:
  Heads(const View<4>& from, int batches, int tokens, int heads, int size)
      : tokens_(tokens),
        heads_(heads),
        width_(ceil_div(size, Chunk::kSize)),
        chunks_(start(batches, 0, 0)) {
    const double cost = static_cast<double>(chunks_.size()) * Chunk::kSize;
    parallel_for(std::int64_t{batches} * heads, cost, [&](std::int64_t plane) {
      const auto batch = static_cast<int>(plane / heads);
      const auto head = static_cast<int>(plane % heads);
      for (int token = 0; token < tokens; ++token) {
        for (int i = 0; i < size; ++i) {
          Chunk& chunk = chunks_[start(batch, token, head) + i / Chunk::kSize];
          Lanes& lanes = i % Chunk::kSize < kLanes ? chunk.low : chunk.high;
          lanes[i % kLanes] = cpu::load(from, batch, token, head, i);
        }
      }
    });
  }

  Row operator()(int batch, int token, int head) const {
    return {chunks_.data() + start(batch, token, head), width_};
  }

 private:
  [[nodiscard]] std::size_t start(std::size_t batch, int token, int head) const {
    return ((batch * heads_ + head) * tokens_ + token) * width_;
  }

  std::size_t tokens_, heads_, width_;
  std::vector<Chunk> chunks_;
};

}  // namespace merganser::attention::dense::cpu_tier
