#pragma once

#include "device/sm80/cp_async.cuh"
#include "gemm/mainloop/sm80/stage.cuh"

// How a whole block brings an operand to shared memory without TMA. What lies outside the operand
// is not read, and becomes zero.
namespace merganser::matmul::sm80 {

// The part of an operand that a tile takes.
struct OperandView {
  const Matrix& matrix;
  Access access;
  const int (&batch)[2];
  const TileRows& rows;
  int k;

  [[nodiscard]] __device__ int element_bytes() const {
    return matrix.dtype == DType::float8_e4m3fn ? 1 : 2;
  }
};

// For aligned operands: asynchronous copies of 16 bytes. Each call takes the next K tile, and may
// lie past the last.
template <typename Target, int kThreads>
class AsyncLoader {
  static constexpr int kPassBytes = kThreads * kVectorBytes;
  static constexpr int kPasses = sizeof(Target) / kPassBytes;
  static constexpr int kPassesPerPanel = Target::kPanelBytes / kPassBytes;
  static_assert(kPassBytes % 1024 == 0, "all passes must swizzle alike");

 public:
  __device__ AsyncLoader(const OperandView& from, int tile_k)
      : offset_(Target::swizzled(from.access.major, threadIdx.x * kVectorBytes)),
        tile_k_(tile_k),
        k_left_(from.k) {
    const int bytes = from.element_bytes();
    const bool k_major = from.access.major == Major::k;
    bytes_per_k_ = k_major ? bytes : kVectorBytes;
    k_tile_bytes_ = from.matrix.stride[kColumnAxis] * tile_k * bytes;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const auto first =
          Target::element_at(from.access.major, i * kPassBytes + threadIdx.x * kVectorBytes, bytes);
      const int row = from.rows.template at<Target::kRows>(first.row);
      source_[i] = __cvta_generic_to_global(from.matrix.data) +
                   from.matrix.offset(from.batch[0], from.batch[1], row, first.k) * bytes;
      const int rows_inside = max(0, min(from.rows.end - row, kVectorBytes / 2));
      bytes_[i] = k_major && rows_inside > 0 ? kVectorBytes : 2 * rows_inside;
      if (i < kPassesPerPanel) k_[i] = first.k;
    }
  }

  __device__ void load_next(Target& to) {
    const int k_inside = min(k_left_, tile_k_);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int limit = max(k_inside - k_[i % kPassesPerPanel], 0) * bytes_per_k_;
      device::cp_async::copy<kVectorBytes>(device::shared_address(&to) + offset_ + i * kPassBytes,
                                           source_[i], min(bytes_[i], limit));
      source_[i] += k_tile_bytes_;
    }
    k_left_ -= tile_k_;
  }

 private:
  std::uint64_t source_[kPasses];
  int bytes_[kPasses];  // as far as the rows limit them
  int k_[kPassesPerPanel];
  std::int64_t k_tile_bytes_;
  unsigned offset_;
  int bytes_per_k_;  // a vector that runs along the rows needs just one
  int tile_k_;
  int k_left_;
};

// Predicated, for the compiler would branch around each load.
template <typename Bits>
__device__ std::uint32_t load_or_zero(bool condition, const Bits* address) {
  std::uint32_t bits = 0;
#define MERGANSER_LOAD_IF(type)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
               : "+r"(bits)                                                                 \
               : "l"(__cvta_generic_to_global(address)), "r"(int{condition}))
  if constexpr (sizeof(Bits) == 1) {
    MERGANSER_LOAD_IF("u8");
  } else {
    MERGANSER_LOAD_IF("u16");
  }
#undef MERGANSER_LOAD_IF
  return bits;
}

// For any operand: single elements, through registers. A warp takes whole lines, so that its loads
// still share sectors, and starts all of them before it needs the first.
template <typename Bits, int kThreads, typename Target>
__device__ void load_elements(const OperandView& from, int first_k, Target& to) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  constexpr int kPassBytes = kThreads * 4;
  constexpr int kPassLines = kPassBytes / kLineBytes;
  constexpr int kHalfBytes = sizeof(Target) / 2;
  constexpr int kPasses = kHalfBytes / kPassBytes;
  static_assert(sizeof(Target) == Target::kRows * kLineBytes && kHalfBytes <= Target::kPanelBytes);

  const bool k_major = from.access.major == Major::k;
  const std::int64_t line_stride = from.matrix.stride[k_major ? kRowAxis : kColumnAxis];
  const std::int64_t element_stride = from.matrix.stride[k_major ? kColumnAxis : kRowAxis];
  std::uint32_t own = threadIdx.x * 4;
  device::pin(own);  // or every address would be kept in registers between K tiles

  std::uint32_t elements[2][kPasses][kPerWord];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto first = Target::element_at(from.access.major, half * kHalfBytes + own, sizeof(Bits));
    const int row = from.rows.template at<Target::kRows>(first.row);
    const int k = first_k + first.k;
    const int lines = k_major ? from.rows.end - row : from.k - k;
    const int width = k_major ? from.k - k : from.rows.end - row;
#pragma unroll
    for (int e = 0; e < kPerWord; ++e) {
      const Bits* source =
          from.matrix.template at<Bits>(from.batch[0], from.batch[1], row, k) + e * element_stride;
      const int lines_inside = e < width ? lines : 0;
#pragma unroll
      for (int i = 0; i < kPasses; ++i, source += kPassLines * line_stride) {
        elements[half][i][e] = load_or_zero(i * kPassLines < lines_inside, source);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kPasses; ++i) {
    std::uint32_t word = 0;
#pragma unroll
    for (int e = 0; e < kPerWord; ++e)
      word += elements[i / kPasses][i % kPasses][e] << e * 8 * sizeof(Bits);
    *device::shared_pointer<std::uint32_t>(
        device::shared_address(&to) + Target::swizzled(Major::mn, i * kPassBytes + own)) = word;
  }
}

// Whichever of the two the operand allows. K tiles come in order.
template <typename Target, int kThreads>
class Loader {
 public:
  __device__ Loader(const OperandView& from, int tile_k)
      : from_(from), async_(from, tile_k), tile_k_(tile_k) {}

  __device__ void load(int k_tile, Target& to) {
    if (from_.access.aligned) return async_.load_next(to);
    if (from_.element_bytes() == 1)
      return load_elements<std::uint8_t, kThreads>(from_, k_tile * tile_k_, to);
    load_elements<std::uint16_t, kThreads>(from_, k_tile * tile_k_, to);
  }

 private:
  OperandView from_;
  AsyncLoader<Target, kThreads> async_;
  int tile_k_;
};

}  // namespace merganser::matmul::sm80
