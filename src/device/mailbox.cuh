#pragma once

#include <bit>

#include "device/pipeline.cuh"

namespace merganser::device {

// A ring of messages from one thread to the other roles of a cluster. Nobody says when a message
// has been read: the sender must know by other means that no reader is kSlots behind.
template <typename Message, int kSlots>
class Mailbox {
  static_assert(sizeof(Message) % sizeof(uint4) == 0);

  struct Slot {
    alignas(uint4) Message message;
    Handover<> posted;
  };

 public:
  // By one warp, before a __syncthreads.
  __device__ void init() {
    static_assert(kSlots <= kWarpSize);
    if (lane_index() < kSlots) slots_[lane_index()].posted.init_for_threads(1);
  }

  class Cursor {
   public:
    __device__ explicit Cursor(Mailbox& mailbox) : at_(mailbox.slots_) {}

    __device__ const Message& receive() {
      at_->posted.wait(at_.lap());
      const Message& message = at_->message;
      at_.advance();
      return message;
    }

    __device__ void post(const Message& message) {
      at_->message = message;
      at_->posted.signal();
      at_.advance();
    }

    // To another block of the cluster.
    __device__ void post_to(int rank, const Message& message) {
      struct Pieces {
        uint4 of[sizeof(Message) / sizeof(uint4)];
      };
      const std::uint32_t barrier = in_block(&at_->posted, rank);
      std::uint32_t to = in_block(&at_->message, rank);
      asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                   "n"(sizeof(Message))
                   : "memory");
      for (const uint4& piece : std::bit_cast<Pieces>(message).of) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], "
            "{%1, %2, %3, %4}, [%5];" ::"r"(to),
            "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(barrier)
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

    RingCursor<Slot, kSlots> at_;
  };

 private:
  Slot slots_[kSlots];
};

}  // namespace merganser::device
