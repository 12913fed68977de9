#pragma once

#include "device/warp.cuh"

namespace merganser::delta {

// A value of each thread that waits in shared memory, to leave its registers to other work. With
// kThreads 0 there is no room, and the compiler must find its own.
template <typename Value, int kThreads>
class Parked {
  static constexpr int kPieces = sizeof(Value) / sizeof(uint4);

 public:
  struct Place {
    uint4 pieces[kPieces][kThreads];
  };

  __device__ explicit Parked(Place& place) : place_(place) {}
  __device__ Parked(Place& place, const Value& value) : place_(place) { store(value); }

  __device__ void store(const Value& value) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      place_.pieces[i][threadIdx.x] = reinterpret_cast<const uint4*>(&value)[i];
  }

  // In assembly, or the compiler would keep the registers after all.
  __device__ Value operator*() const {
    Value value;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      uint4& piece = reinterpret_cast<uint4*>(&value)[i];
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                   : "r"(device::shared_address(&place_.pieces[i][threadIdx.x]))
                   : "memory");
    }
    return value;
  }

 private:
  Place& place_;
};

template <typename Value>
class Parked<Value, 0> {
 public:
  struct Place {};

  __device__ explicit Parked(Place& /*place*/) {}
  __device__ Parked(Place& /*place*/, const Value& value) : value_(value) {}

  __device__ void store(const Value& value) { value_ = value; }
  __device__ Value operator*() const { return value_; }

 private:
  Value value_;
};

}  // namespace merganser::delta
