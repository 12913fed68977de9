#pragma once

#include "device/convert.cuh"
#include "device/reduce.cuh"
#include "gemm/gemv/sm90/config.h"

// Which slots a block has.
namespace merganser::matmul::gemv::sm90 {

inline constexpr int kDropped = -1;
inline constexpr int kBadExpert = -2;

// Where a slot's id and weight are.
class Slot {
 public:
  __device__ Slot(const Gemv& p, const Divisor& by_token, int slot) : p_(p) {
    const int token = by_token.quotient(slot);
    shared_ = static_cast<int>(by_token.remainder(slot)) - (p.repeats * p.terms - p.shared);
    entry_ = shared_ < 0 ? slot - token * p.shared : token * p.shared + shared_;
  }

  [[nodiscard]] __device__ int expert() const {
    if (!p_.expert_ids) return 0;
    const std::int64_t id = load_index(p_.expert_ids, shared_ < 0 ? entry_ : 0);
    if (shared_ >= 0) return p_.experts - p_.shared + shared_;
    return id < 0 ? kDropped : id < p_.experts ? static_cast<int>(id) : kBadExpert;
  }

  [[nodiscard]] __device__ float weight() const {
    if (!p_.weights) return 1;
    return device::load_float(shared_ < 0 ? p_.weights : p_.shared_weights, entry_);
  }

 private:
  const Gemv& p_;
  int shared_;  // which of the shared experts, or negative
  int entry_;
};

// Lane v has the slot of the block's vector v.
struct BlockSlots {
  int count;
  int own;

  __device__ static BlockSlots from(int first, int count) {
    return {count, first + device::lane_index()};
  }

  // A sort in place of a launch: among the slots of one expert, every `width`th takes itself and
  // those that follow, and the others take none. By the whole block.
  __device__ static BlockSlots sharing(const Gemv& p, const Divisor& by_token, int slot, int expert,
                                       int width, unsigned (&matches)[kWarpSize]) {
    const int lane = device::lane_index();
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i - lane < p.slots;
         i += static_cast<int>(blockDim.x)) {
      const bool same = Slot(p, by_token, min(i, p.slots - 1)).expert() == expert;
      const unsigned word = __ballot_sync(device::kAllLanes, same && i < p.slots);
      if (lane == 0) matches[i / kWarpSize] = word;
    }
    __syncthreads();
    const int first = lane * kWarpSize;
    const unsigned word = first < p.slots ? matches[lane] : 0;
    unsigned later = word & __funnelshift_lc(0, ~0U, max(slot - first, 0));
    BlockSlots taken{};
    if (__reduce_add_sync(device::kAllLanes, __popc(word ^ later)) % width != 0) return taken;
#pragma unroll 1
    for (; taken.count < width; ++taken.count) {
      const int next =
          __reduce_min_sync(device::kAllLanes, later != 0 ? first + __ffs(later) - 1 : kMaxSlots);
      if (next == kMaxSlots) break;
      if (next / kWarpSize == lane) later &= later - 1;
      if (lane == taken.count) taken.own = next;
    }
    return taken;
  }
};

}  // namespace merganser::matmul::gemv::sm90
