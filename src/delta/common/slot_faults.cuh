#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/divisor.h"
#include "delta/common/ragged.h"
#include "delta/common/slot_faults.h"
#include "device/launch.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/warp.cuh"

// How a GPU finds faulty rows. They first run like any other, and are then overwritten with NaN,
// which is therefore the last value in a slot that two of them raced for.
//
// Each block of a decode kernel scans a small table by itself, which costs no launch. That work
// grows with the square of the batch, so a large table gets a second kernel, which is linear.
namespace merganser::delta {

// The slots that a call writes, as its blocks scan them.
struct ScannedTable {
  static constexpr int kMaxEntries = 512;

  int entries = 0;
  int enabled = 0;  // also with no entries, if there are counts to check
  const std::byte* data = nullptr;
  int columns = 1;
  int null_slot = kNoSlot;
  Divisor by_columns;
  int row_bytes = 0;
  int column_bytes = 0;
  bool needs_second_kernel = false;

  explicit ScannedTable(const Slots& slots) : enabled(static_cast<bool>(slots.accepted)) {
    if (!slots.can_conflict()) return;
    const std::int64_t size = std::int64_t{slots.rows} * slots.writes_per_row();
    const auto bytes = [&](int axis) {
      return slots.write.stride[axis] * size_of(slots.write.dtype);
    };
    needs_second_kernel = size > kMaxEntries || !std::in_range<int>(slots.count) ||
                          !std::in_range<int>(bytes(0) * kMaxEntries) ||
                          !std::in_range<int>(bytes(1) * kMaxEntries);
    enabled = !needs_second_kernel;
    if (needs_second_kernel) return;
    entries = size;
    data = static_cast<const std::byte*>(slots.write.data);
    columns = slots.writes_per_row();
    if (std::in_range<int>(slots.null_slot)) null_slot = slots.null_slot;
    by_columns = Divisor(columns);
    row_bytes = bytes(0);
    column_bytes = bytes(1);
  }
};

// A block's scan of the table, for a row that is not padding. It lives in shared memory, where the
// entries arrive beside the row's state without holding registers. It compares only their low words
// and ignores which rows are padding, so a match is then checked exactly.
template <int kThreads>
class TableScan {
 public:
  // The block's work, which waits here too.
  struct WorkTile {
    int row;
    Interval part;  // its heads or channels
    int source;
    int accepted_in_range;
  };

  __device__ void start(const ScannedTable& table, const WorkTile& work) {
    if (!table.enabled) return;
    if (threadIdx.x == 0) work_ = work;
#pragma unroll 1
    for (int first = 0; first < table.entries; first += kThreads) {
      const unsigned entry = min(first + static_cast<int>(threadIdx.x), table.entries - 1);
      const int offset = static_cast<int>(table.by_columns.quotient(entry)) * table.row_bytes +
                         static_cast<int>(table.by_columns.remainder(entry)) * table.column_bytes;
      device::cp_async::copy<sizeof(int)>(device::shared_address(slots_ + first + threadIdx.x),
                                          table.data + offset);
      if (kThreads == ScannedTable::kMaxEntries) break;
    }
  }

  // All threads call it, after their last store.
  __device__ void finish(const ScannedTable& table, const OnPool auto& problem) const {
    if (table.enabled) resolve(table.entries, table.columns, table.null_slot, problem);
  }

 private:
  static_assert(ScannedTable::kMaxEntries % kThreads == 0);

  // Inlined, it would cost the kernel's own work registers.
  __device__ __noinline__ void resolve(int entries, int columns, int null_slot,
                                       const OnPool auto& problem) const {
    device::cp_async::wait_all();
    __syncthreads();
    if (!__syncthreads_or(is_suspect(entries, columns, null_slot))) return;
    const bool found = kIsRagged<std::remove_cvref_t<decltype(problem)>>
                           ? has_fault(entries, columns, problem.slot_uses(), work_.row)
                           : has_fault(entries, columns, problem.slots, work_.row);
    if (__syncthreads_or(found)) problem.poison(work_.row, work_.part, whole_block());
  }

  [[nodiscard]] __device__ bool is_suspect(int entries, int columns, int null_slot) const {
    const int own = work_.row * columns;
    bool found = !work_.accepted_in_range;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      const int slot = slots_[entry];
      if (static_cast<unsigned>(entry - own) < columns) continue;
      if (slot < 0 || slot == null_slot) continue;  // Padding repeats.
      found |= slot == work_.source;
#pragma unroll 1
      for (int column = 0; column < columns; ++column) found |= slot == slots_[own + column];
    }
    return found;
  }

  [[nodiscard]] __device__ static bool has_fault(int entries, int columns, const auto& slots,
                                                 int row) {
    int own_columns = columns;
    if constexpr (requires { slots.length(row); }) own_columns = min(columns, slots.length(row));
    bool found = !slots.accepted_in_range(row);
    const std::int64_t source = slots.source(row);
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      const int other = entry / columns;
      const std::int64_t slot = slots.written(other, entry % columns);
      if (other == row || slot == kNoSlot) continue;
      found |= slot == source;
#pragma unroll 1
      for (int column = 0; column < own_columns; ++column)
        found |= slot == load_index(slots.write, row, column);
    }
    return found;
  }

  WorkTile work_;
  int slots_[ScannedTable::kMaxEntries];
};

namespace detail {

inline constexpr int kFaultThreads = 512;
inline constexpr int kSlotsPerBlock = 8192;

// A block watches a range of slots (x), and poisons a part of the heads or channels (y).
template <OnPool Problem>
__global__ void __launch_bounds__(kFaultThreads)
    slot_faults_kernel(const __grid_constant__ Problem problem) {
  constexpr int kNobody = -1;
  constexpr int kSeveral = -2;
  __shared__ int writers[kSlotsPerBlock];
  __shared__ bool faulty[kFaultThreads];
  const auto uses = problem.slot_uses();
  const int thread = static_cast<int>(threadIdx.x);
  const auto writer_of = [&](std::int64_t slot) {
    const std::int64_t place = slot - std::int64_t{blockIdx.x} * kSlotsPerBlock;
    return place >= 0 && place < kSlotsPerBlock ? writers + place : nullptr;
  };
  const auto for_each_write = [&](int first_row, int rows, const auto& visit) {
    const int columns = uses.writes_per_row();
#pragma unroll 1
    for (std::int64_t entry = thread; entry < std::int64_t{rows} * columns;
         entry += kFaultThreads) {
      const int row = first_row + static_cast<int>(entry / columns);
      if (int* writer = writer_of(uses.written(row, static_cast<int>(entry % columns))))
        visit(row, writer);
    }
  };

  for (int i = thread; i < kSlotsPerBlock; i += kFaultThreads) writers[i] = kNobody;
  __syncthreads();
  for_each_write(0, uses.rows, [&](int row, int* writer) {
    const int earlier = atomicCAS(writer, kNobody, row);
    if (earlier != kNobody && (earlier != row || !uses.kWritesInOrder))
      atomicExch(writer, kSeveral);
  });

  const auto edge = [&](std::int64_t y) {
    return static_cast<int>(y * problem.width() / gridDim.y);
  };
  for (int first_row = 0; first_row < uses.rows; first_row += kFaultThreads) {
    __syncthreads();
    const int rows = min(uses.rows - first_row, kFaultThreads);
    bool found = false;
    if (const int row = first_row + thread; thread < rows) {
      const int* writer = writer_of(uses.source(row));
      found = (writer != nullptr && *writer != kNobody && *writer != row) ||
              (blockIdx.x == 0 && has_bad_count(uses, row));
    }
    faulty[thread] = found;
    __syncthreads();
    for_each_write(first_row, rows, [&](int row, const int* writer) {
      if (*writer == kSeveral) faulty[row - first_row] = found = true;
    });
    if (!__syncthreads_or(found)) continue;
#pragma unroll 1
    for (int i = 0; i < rows; ++i) {
      if (faulty[i])
        problem.poison(first_row + i, {edge(blockIdx.y), edge(blockIdx.y + 1)}, whole_block());
    }
  }
}

}  // namespace detail

// The second kernel, to follow the one that ran the rows.
template <OnPool Problem>
void launch_slot_faults(const Problem& problem, const Context& context) {
  constexpr int kUsefulBlocks = 32;
  const std::int64_t slots = std::max<std::int64_t>(problem.slots.count, 1);
  const auto ranges = static_cast<int>(ceil_div<std::int64_t>(slots, detail::kSlotsPerBlock));
  const int parts = std::max(std::min(kUsefulBlocks / ranges, problem.width()), 1);
  device::launch(detail::slot_faults_kernel<Problem>,
                 {.blocks = dim3(ranges, parts), .threads = dim3(detail::kFaultThreads)}, context,
                 problem);
}

}  // namespace merganser::delta
