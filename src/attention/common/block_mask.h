#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/band.h"

// Any mask, as blocks of 128 queries by 128 keys that are empty, full or partial. It is three
// contiguous int32 tensors, which python/merganser/masks and compile_mask make:
//
//   lists    [B or 1, H or 1, query blocks + key blocks, 3]
//            For each block of queries, and then for each block of keys: the start and the count of
//            its entries, and one element of the schedule (see `scheduled`).
//   entries  [N, 2]
//            A block of the other side that is not empty, and its bitmap or -1 if it is full. Each
//            list is in rising order of blocks.
//   bitmaps  [M, 2, 128, 4]
//            128 bits for each query of a partial block, and then 128 for each of its keys.
//
// Blocks count from row 0 of the operands, also where sequences are packed. The mask says nothing
// of what lies past the last query or key; a Band removes that. Every index is clamped as it is
// read.
namespace merganser::attention {

inline constexpr int kMaskBlock = 128;
inline constexpr int kBitmapRowWords = kMaskBlock / 32;
inline constexpr int kBitmapWords = kMaskBlock * kBitmapRowWords;  // of one orientation

struct BlockMask {
  static constexpr int kListWords = 3;
  static constexpr int kFull = -1;

  struct Entry {
    int block;
    int bitmap;

    [[nodiscard]] MERGANSER_HOST_DEVICE bool is_full() const { return bitmap < 0; }
  };

  struct Row {
    int batch, head, block;
  };

  const std::int32_t* lists = nullptr;
  const std::int32_t* entries = nullptr;
  const std::uint32_t* bitmaps = nullptr;
  int batches = 1;  // 1 where it is broadcast
  int heads = 1;    // query heads; likewise
  int query_blocks = 0;
  int key_blocks = 0;
  int entry_count = 0;
  int bitmap_count = 0;

  MERGANSER_HOST_DEVICE explicit operator bool() const { return lists != nullptr; }

  [[nodiscard]] MERGANSER_HOST_DEVICE int blocks(Rows rows) const {
    return rows == Rows::queries ? query_blocks : key_blocks;
  }

  // The indices of a block's entries. A block past the last has none.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range list(Rows rows, int batch, int head, int block) const {
    if (block >= blocks(rows)) return {};
    const int plane = (batches > 1 ? batch : 0) * heads + (heads > 1 ? head : 0);
    const std::int32_t* words = lists + list_offset(rows, plane, block);
    const int start = clamped(words[0], entry_count);
    return {start, start + clamped(words[1], entry_count - start)};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Entry entry(Rows rows, int index) const {
    const std::int32_t* words = entries + std::int64_t{2} * index;

    return {clamped(words[0], blocks(other(rows)) - 1), std::min(words[1], bitmap_count - 1)};
  }

  // The four words of a query or a key, given by its position. Bit c % 32 of word c / 32 is set if
  // it sees column c of the block.
  [[nodiscard]] MERGANSER_HOST_DEVICE const std::uint32_t* bits(Rows rows, int bitmap,
                                                                int row) const {
    return bitmaps + (std::int64_t{2} * bitmap + static_cast<int>(rows)) * kBitmapWords +
           (row & (kMaskBlock - 1)) * kBitmapRowWords;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool sees(Rows rows, Entry entry, int row, int column) const {
    if (entry.is_full()) return true;
    return (bits(rows, entry.bitmap, row)[column % kMaskBlock / 32] >> column % 32 & 1) != 0;
  }

  // Every block of every head of every batch once, those with the most entries first, for `rank` in
  // [0, all_batches * all_heads * blocks(rows)). Heads and batches that share a list are adjacent.
  //
  // With planes numbered batch * heads + head, the schedule holds plane * blocks(rows) + block, and
  // its element r lies in the list that r would name.
  [[nodiscard]] MERGANSER_HOST_DEVICE Row scheduled(Rows rows, int rank, int all_batches,
                                                    int all_heads) const {
    const int count = blocks(rows);
    const int head_copies = all_heads / heads;
    const int copies = all_batches / batches * head_copies;
    const int place = rank / copies;
    const int copy = rank % copies;
    const int row = clamped(lists[list_offset(rows, place / count, place % count) + 2],
                            batches * heads * count - 1);
    const int plane = row / count;
    return {plane / heads + copy / head_copies, plane % heads + copy % head_copies, row % count};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t list_offset(Rows rows, int plane,
                                                               int block) const {
    const int first = rows == Rows::queries ? 0 : query_blocks;
    return (std::int64_t{plane} * (query_blocks + key_blocks) + first + block) * kListWords;
  }

 private:
  MERGANSER_HOST_DEVICE static int clamped(int value, int highest) {
    return std::max(std::min(value, highest), 0);
  }
};

}  // namespace merganser::attention
