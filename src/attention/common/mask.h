#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/band.h"
#include "attention/common/block_mask.h"
#include "core/boundaries.h"
#include "core/view.h"

// Which keys a query sees: those that its sequence's Band, the segment ids and the BlockMask all
// allow. Every position is a row of the operands.
namespace merganser::attention {

struct Sequence {
  int batch;
  Band band;

  [[nodiscard]] MERGANSER_HOST_DEVICE Range rows(Rows side) const {
    return side == Rows::queries ? band.queries : band.keys;
  }
};

// Consecutive queries, or keys, of one sequence: what a thread block owns. It may reach past the
// end of the sequence, and with a block mask also start before it. Only `own` may be stored, and
// the other rows may hold anything, NaN included.
struct RowBlock {
  int sequence;
  int first;
  Range own;  // empty for a spare row block, which has no work
};

struct Masks {
  int batches = 0;
  int queries = 0;
  int keys = 0;
  Window window;
  int packed_sequences = 0;              // as sequences() counts them; 0 without cu_seqlens
  View<1> cu_seqlens_q, cu_seqlens_k;    // both or neither; with them, there is one batch
  View<2> query_segments, key_segments;  // both or neither; equal ids see each other
  BlockMask blocks;

  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_packed() const { return packed_sequences > 0; }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_bad_boundary(int first = 0, int step = 1) const {
    return merganser::has_bad_boundary(cu_seqlens_q, packed_sequences - 2, queries, first, step) ||
           merganser::has_bad_boundary(cu_seqlens_k, packed_sequences - 2, keys, first, step);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int length(Rows side) const {
    return side == Rows::queries ? queries : keys;
  }

  // Where sequences are packed, the rows before the first boundary and those after the last count
  // as two more, in which nothing is seen. So a kernel that serves them all writes every row.
  [[nodiscard]] MERGANSER_HOST_DEVICE int sequences() const {
    return is_packed() ? packed_sequences : batches;
  }

  // Its rows lie inside the operands whatever the boundaries hold.
  [[nodiscard]] MERGANSER_HOST_DEVICE Sequence sequence(int index) const {
    if (!is_packed()) return {index, Band::of({0, queries}, {0, keys}, window)};
    const Range query_rows = extent(Rows::queries, index);
    const Range key_rows = extent(Rows::keys, index);
    if (index == 0 || index + 1 == packed_sequences) return {0, {query_rows, key_rows}};
    return {0, Band::of(query_rows, key_rows, window)};
  }

  // From a query's own key to another key of its sequence.
  [[nodiscard]] MERGANSER_HOST_DEVICE int distance(const Band& band, int query, int key) const {
    return key - query - (band.low + window.left);
  }

  // Row blocks of `height` rows are numbered through all sequences, with no planning pass. This
  // many are enough, whatever the boundaries.
  [[nodiscard]] MERGANSER_HOST_DEVICE int row_blocks(Rows side, int height) const {
    return is_packed() ? length(side) / height + packed_sequences
                       : batches * ceil_div(length(side), height);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int first_row_block(Rows side, int height,
                                                          int sequence) const {
    return is_packed() ? boundary(side, sequence) / height + sequence
                       : sequence * ceil_div(length(side), height);
  }

  // Where the first row block of a sequence with these rows starts. With a block mask, `height`
  // must divide kMaskBlock, and no row block straddles two blocks.
  [[nodiscard]] MERGANSER_HOST_DEVICE int origin(Range rows, int height) const {
    return blocks ? rows.begin / height * height : rows.begin;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE RowBlock row_block(Rows side, int height, int index) const {
    const int sequence = sequence_of_row_block(side, height, index);
    const Range rows = is_packed() ? extent(side, sequence) : Range{0, length(side)};
    const int place = index - first_row_block(side, height, sequence);
    // The limit only keeps the product from overflowing where boundaries are bad.
    const int first = origin(rows, height) + std::min(place, length(side) / height + 1) * height;
    return {sequence, first, rows & Range{first, first + height}};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int batch_of(const RowBlock& row_block) const {
    return is_packed() ? 0 : row_block.sequence;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t segment(Rows side, int batch, int row) const {
    return side == Rows::queries ? load_index(query_segments, batch, row)
                                 : load_index(key_segments, batch, row);
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE int boundary(Rows side, int index) const {
    if (index == 0) return 0;
    if (index == packed_sequences) return length(side);
    const std::int64_t given = side == Rows::queries ? load_index(cu_seqlens_q, index - 1)
                                                     : load_index(cu_seqlens_k, index - 1);
    return static_cast<int>(std::min<std::int64_t>(std::max<std::int64_t>(given, 0), length(side)));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Range extent(Rows side, int index) const {
    const int begin = boundary(side, index);
    return {begin, std::max(begin, boundary(side, index + 1))};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int sequence_of_row_block(Rows side, int height,
                                                                int index) const {
    if (!is_packed()) return index / ceil_div(length(side), height);
    int low = 0;
    for (int high = packed_sequences - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_row_block(side, height, middle) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace merganser::attention
