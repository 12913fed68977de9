#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/common/block_mask.h"
#include "core/view.h"
#include "merganser/context.h"

// compile_mask: from booleans to a BlockMask whose sizes follow from shapes alone. Every list has
// room for all blocks of the other side, and every block of the booleans has a bitmap.
namespace merganser::attention::masks {

enum class Kind : std::uint8_t { empty, partial, full };

struct Problem {
  View<4> mask;  // bytes
  // Of the booleans, which is 1 where they are broadcast.
  int rows, columns;
  BlockMask shape;  // with no pointers
  std::int32_t* lists;
  std::int32_t* entries;
  std::uint32_t* bitmaps;

  [[nodiscard]] MERGANSER_HOST_DEVICE int planes() const { return shape.batches * shape.heads; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int row_blocks() const { return ceil_div(rows, kMaskBlock); }
  [[nodiscard]] MERGANSER_HOST_DEVICE int column_blocks() const {
    return ceil_div(columns, kMaskBlock);
  }

  // The bitmap of the block where a list's own block meets `theirs`.
  [[nodiscard]] MERGANSER_HOST_DEVICE int bitmap(Rows side, int plane, int own, int theirs) const {
    const int row = std::min(side == Rows::queries ? own : theirs, row_blocks() - 1);
    const int column = std::min(side == Rows::queries ? theirs : own, column_blocks() - 1);
    return (plane * row_blocks() + row) * column_blocks() + column;
  }

  // The booleans of one bitmap.
  struct Block {
    const std::uint8_t* plane;
    int first_row, first_column;
  };

  [[nodiscard]] MERGANSER_HOST_DEVICE Block block(int bitmap) const {
    const int plane = bitmap / column_blocks() / row_blocks();
    return {mask.at<const std::uint8_t>(plane / shape.heads, plane % shape.heads),
            bitmap / column_blocks() % row_blocks() * kMaskBlock,
            bitmap % column_blocks() * kMaskBlock};
  }

  // The last row and column go on past the edge, so a block there can still be full or empty.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_set(const Block& block, int row, int column) const {
    return block.plane[mask.offset(0, 0, std::min(block.first_row + row, rows - 1),
                                   std::min(block.first_column + column, columns - 1))] != 0;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int first_entry(Rows side, int plane, int block) const {
    const int before = side == Rows::queries ? plane : planes() + plane;
    return (before * shape.blocks(side) + block) * shape.blocks(other(side));
  }

  // List `row` of all the planes' lists on one side.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int32_t* list(Rows side, int row) const {
    return lists + shape.list_offset(side, row / shape.blocks(side), row % shape.blocks(side));
  }

  MERGANSER_HOST_DEVICE void write_entry(int index, int block, int bitmap, Kind kind) const {
    entries[std::int64_t{2} * index] = block;
    entries[std::int64_t{2} * index + 1] = kind == Kind::partial ? bitmap : BlockMask::kFull;
  }
};

// A Kind for each bitmap.
inline std::size_t workspace_size(const Problem& problem) { return problem.shape.bitmap_count; }

void run_on_cpu(const Problem& problem, const Context& context);

namespace sm80 {
void run(const Problem& problem, const Context& context);
}  // namespace sm80

}  // namespace merganser::attention::masks
