#pragma once

#include <bit>

#include "device/pipeline.cuh"

namespace merganser::device {

// Hands work tiles from a scheduler's thread to the other roles of a cluster. It has no empty
// barriers: the scheduler must know by other means that no reader is kSlots behind.
template <typename Item, int kSlots>
class WorkQueue {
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
    __device__ explicit Cursor(WorkQueue& queue) : at_(queue.slots_) {}

    // The next item, once it is there.
    [[nodiscard]] __device__ const Item& front() const {
      at_->full.wait(at_.phase());
      return at_->item;
    }

    __device__ void advance(int items = 1) { at_.advance(items); }

    __device__ const Item& pop() {
      const Item& item = front();
      advance();
      return item;
    }

    // fill(item) writes it in place.
    template <typename Fill>
    __device__ __forceinline__ void emplace(Fill&& fill) {
      fill(at_->item);
      at_->full.arrive();
      at_.advance();
    }

    __device__ void push(const Item& item) {
      emplace([&](Item& slot) { slot = item; });
    }

    // To another block of the cluster.
    __device__ void push_remote(int rank, const Item& item) {
      static_assert(sizeof(Item) % sizeof(uint4) == 0);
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

  __device__ Cursor cursor() { return Cursor(*this); }

 private:
  Slot slots_[kSlots];
};

}  // namespace merganser::device
