#pragma once

#include <bit>

#include "device/pipeline.cuh"

namespace merganser::device {

// Hands work tiles from a scheduler's thread to the other roles of a cluster. It has no empty
// barriers: the scheduler must know by other means that no reader is kSlots behind.
template <typename Item, int kSlots>
class WorkQueue {
  static_assert(sizeof(Item) % sizeof(uint4) == 0);

  struct Slot {
    alignas(uint4) Item item;
    Mbarrier<> full;
  };

 public:
  // By one warp, before a __syncthreads.
  __device__ void init() {
    static_assert(kSlots <= kWarpSize);
    if (lane_index() < kSlots) slots_[lane_index()].full.init_for_threads(1);
  }

  class Cursor {
   public:
    __device__ explicit Cursor(WorkQueue& mailbox) : at_(mailbox.slots_) {}

    __device__ const Item& pop() {
      at_->full.wait(at_.phase());
      const Item& item = at_->item;
      at_.advance();
      return item;
    }

    __device__ void push(const Item& item) {
      at_->item = item;
      at_->full.arrive();
      at_.advance();
    }

    // To another block of the cluster.
    __device__ void push_remote(int rank, const Item& item) {
      struct Words {
        uint4 of[sizeof(Item) / sizeof(uint4)];
      };
      const std::uint32_t barrier = in_block(&at_->full, rank);
      std::uint32_t to = in_block(&at_->item, rank);
      asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                   "n"(sizeof(Item))
                   : "memory");
      for (const uint4& word : std::bit_cast<Words>(item).of) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], "
            "{%1, %2, %3, %4}, [%5];" ::"r"(to),
            "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w), "r"(barrier)
            : "memory");
        to += sizeof(uint4);
      }
      at_.advance();
    }

   private:
    __device__ static std::uint32_t in_block(const void* local, int rank) {
      std::uint32_t there;
      asm("mapa.shared::cluster.u32 %0, %1, %2;"
          : "=r"(there)
          : "r"(shared_address(local)), "r"(rank));
      return there;
    }

    PipelineState<Slot, kSlots> at_;
  };

 private:
  Slot slots_[kSlots];
};

}  // namespace merganser::device
