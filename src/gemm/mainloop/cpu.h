#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gemm/common/product.h"

// The CPU tier's main loop: the accumulator of one block of a product, in float32.
namespace merganser::cpu {

// With its two packed operands, a block stays in the second-level cache.
inline constexpr int kBlockRows = 192;
inline constexpr int kBlockColumns = 256;

struct Block {
  int batch[2];
  std::vector<int> rows{};     // of a
  std::vector<int> columns{};  // rows of b, which need not be neighbours
};

// Gives the elements of a row of b from a column on, for a b that is not stored as it is
// multiplied.
using RowReader = std::function<void(int row, int first, std::span<float> values)>;

class Accumulator {
 public:
  Accumulator(const matmul::Product& product, const Block& block, const RowReader& read_b = {});

  // By position within the block.
  float operator()(std::size_t row, std::size_t column) const {
    return values_[row * stride_ + column];
  }

 private:
  std::size_t stride_;
  std::vector<float> values_;
};

}  // namespace merganser::cpu
