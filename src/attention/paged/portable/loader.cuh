#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged/portable/layout.cuh"
#include "attention/paged/schedule.h"
#include "device/async_copy.cuh"

namespace merganser::attention::paged::portable {

// Copies a piece's blocks to shared memory, with zeros for every key outside the piece. Each lane
// looks up the page of one key, a block ahead, so any page size costs the same.
template <typename L>
class Loader {
 public:
  __device__ Loader(const Problem& problem, const Piece& piece, int key_head)
      : problem_(problem),
        keys_(piece.keys),
        request_(piece.request.index),
        key_head_(key_head),
        key_(piece.blocks.begin * L::kKeys + device::warp_index() * kWarpKeys +
             device::lane_index() % kWarpKeys) {
    look_up();
  }

  __device__ void start_next_block(std::uint32_t stage) {
    const int page = problem_.checked_page(std::int64_t{entry_[1]} << 32 | entry_[0]);
    const unsigned slot = problem_.by_page_size.remainder(key_);
    const auto row = [&](const View<4>& cache) {
      const std::int64_t offset = cache.offset(page, slot, key_head_) * L::kElementBytes;
      return page == kNoPage ? 0 : __cvta_generic_to_global(cache.data) + offset;
    };
    copy_rows(stage, row(problem_.k_cache), problem_.key_size);
    if constexpr (!L::kLatent)
      copy_rows(stage + L::kValueOffset, row(problem_.v_cache), problem_.value_size);
    key_ += L::kKeys;
    look_up();
  }

 private:
  static constexpr int kCopyBytes = 16;
  static constexpr int kWarpKeys = L::kKeys / L::kWarps;
  static constexpr int kRowLanes = std::min(L::kRowBytes, 128) / kCopyBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kRowLanes;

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

  // `own_row` is the address of this lane's key, or 0.
  __device__ static void copy_rows(std::uint32_t matrix, std::uint64_t own_row, int size) {
    const int first_row = device::lane_index() / kRowLanes;
    const int first_byte = device::lane_index() % kRowLanes * kCopyBytes;
    const std::uint32_t shared =
        matrix + (static_cast<int>(threadIdx.x) / kWarpSize * kWarpKeys + first_row) * L::kPitch +
        first_byte;
#pragma unroll
    for (int row = 0; row < kWarpKeys; row += kRowsAtOnce) {
      const std::uint64_t source = __shfl_sync(device::kAllLanes, own_row, first_row + row);
#pragma unroll
      for (int byte = 0; byte < L::kRowBytes; byte += kRowLanes * kCopyBytes) {
        const bool real =
            source != 0 && (L::kLatent || first_byte + byte < size * L::kElementBytes);
        device::async_copy::start<kCopyBytes>(shared + row * L::kPitch + byte,
                                              source + first_byte + byte, real ? kCopyBytes : 0);
      }
    }
  }

  const Problem& problem_;
  Range keys_;
  int request_;
  int key_head_;
  int key_;
  std::uint32_t entry_[2];
};

}  // namespace merganser::attention::paged::portable
