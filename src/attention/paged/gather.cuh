#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/paged/scheduler.h"
#include "core/cuda_status.h"
#include "device/global_memory.cuh"
#include "device/sm80/cp_async.cuh"

// From scattered rows to shared memory. Each lane of a warp finds one row, and then the warp copies
// them all together, so any page size costs the same.
namespace merganser::attention::paged {

inline constexpr int kCopyBytes = 16;
inline constexpr std::uint64_t kNoRow = 0;

// A key whose page is not in the cache is read from here, and its value is zeros. Its scores are
// then NaN, which tells the consumers to look at the page table: see RowMask::hide_absent_keys.
struct alignas(128) MissingKey {
  std::uint16_t nan[kMaxHeadSize];
};
// These bits are NaN in bfloat16, in float16 and in float8.
static __device__ const MissingKey kMissingKey{.nan = {0x7fff}};

// A kernel that named it would have to fetch its address from memory first.
static inline Problem with_missing_key(Problem problem) {
  void* address = nullptr;
  gpu::check(cudaGetSymbolAddress(&address, kMissingKey), "finding a constant");
  problem.missing_key = static_cast<const MissingKey*>(address);
  return problem;
}

inline constexpr unsigned kSectorEntries = 8;  // of a page table in int32

// Brings its sector to L2, if the table has such an entry.
__device__ inline void prefetch_table_entry(const Problem& problem, unsigned request,
                                            unsigned entry) {
  const View<2>& table = problem.page_table;
  device::prefetch_to_l2(
      static_cast<const char*>(table.data) +
          table.offset(request, entry) * (table.dtype == DType::int64 ? 8 : 4),
      problem.requests > 0 && entry < problem.by_page_size.quotient(problem.max_keys));
}

// The global addresses of one key and its value. A key outside the split has kNoRow.
struct KeyRows {
  std::uint64_t key;
  std::uint64_t value;
};

// A lane's key in each block of a split. Its page is looked up a block ahead.
template <int kBlockKeys, bool kLatent = false>
class PagedKvIterator {
 public:
  __device__ PagedKvIterator(const Problem& problem, const KvSplit& work, int key_in_block)
      : problem_(problem),
        keys_(work.keys),
        request_(work.request.index),
        key_head_(kLatent ? 0 : work.key_head),
        key_(work.blocks.begin * kBlockKeys + key_in_block) {
    look_up();
  }

  __device__ KeyRows next(int element_bytes) {
    const int page = problem_.checked_page(std::int64_t{entry_[1]} << 32 | entry_[0]);
    const unsigned slot = problem_.by_page_size.remainder(key_);
    const auto row = [&](const View<4>& cache, std::uint64_t otherwise) -> std::uint64_t {
      const std::int64_t offset = cache.offset(page, slot, key_head_) * element_bytes;
      return page < 0 ? otherwise : __cvta_generic_to_global(cache.data) + offset;
    };
    const std::uint64_t missing_key = __cvta_generic_to_global(problem_.missing_key);
    const KeyRows rows{row(problem_.k_cache, keys_.contains(key_) ? missing_key : kNoRow),
                       row(kLatent ? problem_.k_cache : problem_.v_cache, kNoRow)};
    key_ += kBlockKeys;
    look_up();
    return rows;
  }

 private:
  // The entry stays in two halves, for widening it here would wait for the load.
  __device__ void look_up() {
    const View<2>& table = problem_.page_table;
    const bool wide = table.dtype == DType::int64;
    const auto* entry =
        static_cast<const std::uint32_t*>(table.data) +
        table.offset(request_, problem_.by_page_size.quotient(key_)) * (wide ? 2 : 1);
    entry_[0] = keys_.contains(key_) ? __ldg(entry) : ~0U;
    entry_[1] = keys_.contains(key_) && wide ? __ldg(entry + 1) : 0;
  }

  const Problem& problem_;
  std::conditional_t<kLatent, const Range&, Range> keys_;  // MLA's producer is short of registers
  int request_;
  int key_head_;
  int key_;
  std::uint32_t entry_[2];
};

// How rows lie in shared memory, in runs of 128 bytes.
struct SmemLayout {
  unsigned row_pitch;
  unsigned run_pitch = 128;
  unsigned swizzle = 0;

  // Neighbouring SwizzledMatrix blocks.
  static constexpr SmemLayout swizzled(unsigned rows) { return {128, rows * 128, 16}; }

  // The offset for a multiple of 8 rows, or of 128 bytes, is a term of its own.
  [[nodiscard]] MERGANSER_HOST_DEVICE constexpr unsigned offset(unsigned row, unsigned byte) const {
    return row * row_pitch + byte / 128 * run_pitch + (byte % 128 ^ row % 8 * swizzle);
  }
};

// So many neighbouring lanes copy one row at a time.
template <int kRowBytes>
inline constexpr unsigned kLanesOfRow = std::min(kRowBytes, 128) / kCopyBytes;

// Which of its warp's kRows rows this lane must find: one that it and its neighbours copy.
template <int kRows, int kRowBytes>
__device__ int lookup_row(unsigned lane = device::lane_index()) {
  constexpr unsigned kLanes = kLanesOfRow<kRowBytes>;
  return static_cast<int>((lane % kLanes * (kWarpSize / kLanes) + lane / kLanes) % kRows);
}

// Starts to copy the rows that the warp's lanes found. Zeros stand for kNoRow and for
// what follows a row's first `bytes`.
template <int kRows, int kRowBytes, SmemLayout kTo>
__device__ __forceinline__ void gather_rows(std::uint32_t matrix, std::uint64_t own_row, int bytes,
                                            unsigned lane = device::lane_index()) {
  constexpr int kRowLanes = kLanesOfRow<kRowBytes>;
  constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
  const unsigned first_row = lane / kRowLanes;
  const int first_byte = lane % kRowLanes * kCopyBytes;
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce) {
    const std::uint64_t source =
        __shfl_sync(device::kAllLanes, own_row, row / kRowsAtOnce, kRowLanes);
    const std::uint32_t to = matrix + kTo.offset(first_row + row % 8, first_byte);
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += kRowLanes * kCopyBytes) {
      const bool real = source != kNoRow && first_byte + byte < bytes;
      device::cp_async::copy<kCopyBytes>(to + kTo.offset(row / 8 * 8, byte),
                                         source + first_byte + byte, real ? kCopyBytes : 0);
    }
  }
}

}  // namespace merganser::attention::paged
