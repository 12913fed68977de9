#pragma once

#include <cstdint>

#include "delta/decode/problem.h"
#include "device/convert.cuh"

// A small call runs each instruction once, from a cold cache, so its time follows the length of its
// code. These operands take one instruction for each axis of an address, where a View takes five.
namespace merganser::delta::decode::sm80 {

// In assembly, or the compiler would take the sums apart and keep their pieces in registers.
__device__ inline std::uint64_t stepped(std::uint64_t address, int steps, int bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(steps), "r"(bytes));
  return address;
}

// An element as stored. One field stays 0: two loads into one register would wait for each other.
struct Bits {
  std::uint32_t narrow = 0;
  std::uint32_t wide = 0;
};

// A floating operand of any dtype, whose strides in bytes fit an int. One that is absent reads 0.
template <int kRank>
class Strided {
 public:
  explicit Strided(const View<kRank>& view)
      : data_(reinterpret_cast<std::uintptr_t>(view.data)),
        size_(view ? size_of(view.dtype) : 0),
        is_half_(view.dtype == DType::float16) {
    for (int axis = 0; axis < kRank; ++axis) stride_[axis] = view.stride[axis] * size_;
  }

  // Starts a load, which `to_float` waits for. It gives 0 unless `wanted`.
  template <typename... Index>
  [[nodiscard]] __device__ Bits load_if(bool wanted, Index... index) const {
    return load_at(wanted, address(index...));
  }

  [[nodiscard]] __device__ Bits load_at(bool wanted, std::uint64_t address) const {
    Bits bits;
    asm volatile(
        "{ .reg .pred two, four; setp.ne.b32 two, %3, 0; setp.ne.b32 four, %4, 0;"
        "  @two ld.global.u16 %0, [%2]; @four ld.global.u32 %1, [%2]; }"
        : "+r"(bits.narrow), "+r"(bits.wide)
        : "l"(address), "r"(int{wanted && size_ == 2}), "r"(int{wanted && size_ == 4}));
    return bits;
  }

  [[nodiscard]] __device__ float to_float(Bits bits) const {
    return is_half_ ? device::unpack<device::fp16>(bits.narrow).x
                    : __uint_as_float((bits.narrow << 16) + bits.wide);
  }

  [[nodiscard]] __device__ Bits rounded(float value) const {
    if (size_ == 4) return {.wide = __float_as_uint(value)};
    return {.narrow = is_half_ ? device::pack<device::fp16>(value, 0)
                               : device::pack<device::bf16>(value, 0)};
  }

  __device__ void store_at(bool wanted, std::uint64_t address, Bits bits) const {
    asm volatile(
        "{ .reg .pred two, four; setp.ne.b32 two, %3, 0; setp.ne.b32 four, %4, 0;"
        "  @two st.global.u16 [%2], %0; @four st.global.u32 [%2], %1; }"
        :
        : "r"(bits.narrow), "r"(bits.wide), "l"(address), "r"(int{wanted && size_ == 2}),
          "r"(int{wanted && size_ == 4})
        : "memory");
  }

  template <typename... Index>
  __device__ void store_if(bool wanted, float value, Index... index) const {
    store_at(wanted, address(index...), rounded(value));
  }

  template <typename... Index>
  [[nodiscard]] __device__ std::uint64_t address(Index... index) const {
    static_assert(sizeof...(Index) == kRank);
    std::uint64_t sum = data_;
    int axis = 0;
    ((sum = stepped(sum, index, stride_[axis++])), ...);
    return sum;
  }

  [[nodiscard]] __device__ int stride(int axis) const { return stride_[axis]; }

 private:
  std::uint64_t data_;
  int stride_[kRank];
  int size_;
  int is_half_;  // not bool: a kernel compares words of its parameters in one instruction
};

struct GateOperands {
  Strided<4> g;
  Strided<3> beta;
  Strided<1> a_log;
  Strided<2> dt_bias;

  explicit GateOperands(const Tokens& p)
      : g(p.g), beta(p.beta), a_log(p.a_log), dt_bias(p.dt_bias) {}
};

}  // namespace merganser::delta::decode::sm80
