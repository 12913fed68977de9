#pragma once

#include "device/sm80/cp_async.cuh"
#include "gemm/grouped/sm90/scheduler.cuh"
#include "gemm/mainloop/sm90/producer.cuh"

// TMA loads of a matrix whose rows are divided into groups. It is described as a window of a box's
// rows that may start at any row. A box that is shifted partly out of its window reads zeros there,
// and so stops exactly where a group does.
namespace merganser::matmul::grouped::sm90 {

using Line = char[kTileKBytes];

// `stored` has its groups' rows on kRowAxis.
inline CUtensorMap window_map(Matrix stored, int rows, int columns, int box_rows) {
  stored.stride[0] = 0;
  stored.stride[1] = stored.stride[kRowAxis];
  return gpu::make_tensor_map(stored, {1, rows, std::min(rows, box_rows), columns},
                              {1, 1, box_rows, kTileKBytes / size_of(stored.dtype)},
                              gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
}

// One thread's loads of an operand. With multicast, each of two blocks loads every other box for
// both.
template <int kBoxRows>
class WindowLoader {
 public:
  __device__ WindowLoader(const CUtensorMap& map, int boxes, bool multicast, int rank)
      : map_(&map), boxes_(boxes), multicast_(multicast), first_box_(multicast ? rank : 0) {}

  [[nodiscard]] __device__ int stage_bytes() const { return boxes_ * kBoxRows * kTileKBytes; }

  // With ragged M. Rows past the group would do no harm, but zeros cost no traffic and less power.
  __device__ void load_ragged_m(Line* to, const WorkTile& work, int column,
                                std::uint32_t barrier) const {
    load(to, barrier, [&](int skipped) {
      const int row = work.row + skipped;
      const int shift = min(max(kBoxRows - (work.rows - skipped), 0), row);
      return device::tma::Coordinates{{0, row - shift, shift, column}};
    });
  }

  // With ragged K, where another group's NaN must not meet even a zero.
  __device__ void load_ragged_k(Line* to, const WorkTile& work, int k_tile, int column,
                                std::uint32_t barrier) const {
    const int shift = k_tile == 0 ? -work.lead : 0;
    const int window = work.first + k_tile * kBoxRows - work.lead - shift;
    load(to, barrier, [&](int skipped) {
      return device::tma::Coordinates{{0, window, shift, column + skipped}};
    });
  }

 private:
  template <typename CornerOf>
  __device__ void load(Line* to, std::uint32_t barrier, CornerOf&& corner_of) const {
#pragma unroll 1
    for (int box = first_box_; box < boxes_; box += multicast_ ? 2 : 1) {
      const int skipped = box * kBoxRows;
      if (multicast_) {
        device::tma::load_multicast(to + skipped, *map_, corner_of(skipped), barrier, 0b11);
      } else {
        device::tma::load(to + skipped, *map_, corner_of(skipped), barrier);
      }
    }
  }

  const CUtensorMap* map_;
  int boxes_;
  bool multicast_;
  int first_box_;
};

// What TMA cannot load: rows that are named by indices, and block scales. Two warps copy them, each
// for half the lines of every box, so that a lane holds one index for a box.

inline constexpr int kGatherWarps = kWarpgroupRows / kWarpSize;

enum class Gathered : std::uint8_t { neither, a, b };

struct Gather {
  static constexpr int kNoRow = -1;

  Gathered operand;
  View<1> indices;
  int source_rows;
  const char* data;
  unsigned row_pitch;  // in bytes
  int row_bytes;

  // The load stays in flight until `checked` is called.
  [[nodiscard]] __device__ std::int64_t request(int place, bool inside) const {
    return !inside ? kNoRow : indices ? load_index(indices, place) : place;
  }
  [[nodiscard]] __device__ int checked(std::int64_t index) const {
    return index >= 0 && index < source_rows ? static_cast<int>(index) : kNoRow;
  }

  // Fills the warp's lines of kBoxes boxes that lie side by side in the source, each line from the
  // row that its lane names. Eight lanes copy a line.
  template <int kBoxes>
  __device__ __forceinline__ void copy(Line* to, int warp, int row, int first_byte) const {
    constexpr int kVector = 16;
    const int lane = device::lane_index();
    const int byte = first_byte + lane % 8 * kVector;
    const char* const column = data + byte;
    const std::uint32_t start =
        device::shared_address(to + warp * kWarpSize + lane / 8) + (lane % 8 ^ lane / 8) * kVector;
#pragma unroll
    for (int line = 0; line < kWarpSize; line += 4) {
      const int source = __shfl_sync(device::kAllLanes, row, line + lane / 8);
      const char* const from = column + std::uint64_t{row_pitch} * max(source, 0);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        copy_or_clear((start ^ line % 8 * kVector) + (box * kWarpgroupRows + line) * kTileKBytes,
                      from + box * kTileKBytes,
                      source != kNoRow && byte + box * kTileKBytes < row_bytes);
      }
    }
  }

 private:
  // Half the instructions of a copy with a count of bytes.
  __device__ static void copy_or_clear(std::uint32_t shared, const char* global, bool copies) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.b32 skip, %2, 0; "
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skip; }" ::"r"(shared),
        "l"(__cvta_generic_to_global(global)), "r"(int{copies})
        : "memory");
  }
};

// An operand with a ragged axis, as it lies in memory.
struct GroupedRows {
  Matrix stored;
  int columns;
};

inline GroupedRows grouped_rows(const GroupedProduct& grouped, Gathered operand) {
  const Product& p = grouped.product;
  if (!grouped.ragged_k) return {as_stored(p.a, Major::k), p.k};
  return operand == Gathered::a ? GroupedRows{as_stored(p.a, Major::mn), p.m}
                                : GroupedRows{as_stored(p.b, Major::mn), p.n};
}

inline Gather gather_for(const GroupedProduct& grouped) {
  if (!grouped.row_indices)
    return {.operand = Gathered::neither, .source_rows = grouped.groups.rows};
  const Gathered operand = grouped.gathers_b ? Gathered::b : Gathered::a;
  const auto [stored, columns] = grouped_rows(grouped, operand);
  return {.operand = operand,
          .indices = grouped.row_indices,
          .source_rows = grouped.source_rows,
          .data = static_cast<const char*>(stored.data),
          .row_pitch = static_cast<unsigned>(stored.stride[kRowAxis] * size_of(stored.dtype)),
          .row_bytes = columns * size_of(stored.dtype)};
}

}  // namespace merganser::matmul::grouped::sm90
