#pragma once

#include "device/async_copy.cuh"
#include "gemm/portable/stage.cuh"

// How a whole block brings an operand to shared memory without TMA. What lies outside the operand
// is not read, and becomes zero.
namespace merganser::matmul::portable {

// The part of an operand that a tile takes.
struct Window {
  const Matrix& matrix;
  Access access;
  const int (&batch)[2];
  const Rows& rows;
  int depth;

  [[nodiscard]] __device__ int element_bytes() const {
    return matrix.dtype == DType::float8_e4m3fn ? 1 : 2;
  }
};

// For aligned operands: asynchronous copies of 16 bytes. Each call takes the next step, and may
// lie past the last.
template <typename Target, int kThreads>
class Copier {
  static constexpr int kPassBytes = kThreads * kPieceBytes;
  static constexpr int kPasses = sizeof(Target) / kPassBytes;
  static constexpr int kPassesPerPanel = Target::kPanelBytes / kPassBytes;
  static_assert(kPassBytes % 1024 == 0, "all passes must swizzle alike");

 public:
  __device__ Copier(const Window& from, int step_depth)
      : offset_(Target::swizzled(from.access.major, threadIdx.x * kPieceBytes)),
        step_depth_(step_depth),
        depth_left_(from.depth) {
    const int bytes = from.element_bytes();
    const bool along_depth = from.access.major == Major::depth;
    bytes_per_depth_ = along_depth ? bytes : kPieceBytes;
    step_bytes_ = from.matrix.stride[kColumnAxis] * step_depth * bytes;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const auto first =
          Target::element_at(from.access.major, i * kPassBytes + threadIdx.x * kPieceBytes, bytes);
      const int row = from.rows.template at<Target::kRows>(first.row);
      source_[i] = __cvta_generic_to_global(from.matrix.data) +
                   from.matrix.offset(from.batch[0], from.batch[1], row, first.depth) * bytes;
      const int rows_inside = max(0, min(from.rows.end - row, kPieceBytes / 2));
      bytes_[i] = along_depth && rows_inside > 0 ? kPieceBytes : 2 * rows_inside;
      if (i < kPassesPerPanel) depth_[i] = first.depth;
    }
  }

  __device__ void copy_next(Target& to) {
    const int depth_inside = min(depth_left_, step_depth_);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int limit = max(depth_inside - depth_[i % kPassesPerPanel], 0) * bytes_per_depth_;
      device::async_copy::start<kPieceBytes>(device::shared_address(&to) + offset_ + i * kPassBytes,
                                             source_[i], min(bytes_[i], limit));
      source_[i] += step_bytes_;
    }
    depth_left_ -= step_depth_;
  }

 private:
  std::uint64_t source_[kPasses];
  int bytes_[kPasses];  // as far as the rows limit them
  int depth_[kPassesPerPanel];
  std::int64_t step_bytes_;
  unsigned offset_;
  int bytes_per_depth_;  // a piece that runs along the rows needs just one
  int step_depth_;
  int depth_left_;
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
__device__ void gather(const Window& from, int first_depth, Target& to) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  constexpr int kPassBytes = kThreads * 4;
  constexpr int kPassLines = kPassBytes / kLineBytes;
  constexpr int kHalfBytes = sizeof(Target) / 2;
  constexpr int kPasses = kHalfBytes / kPassBytes;
  static_assert(sizeof(Target) == Target::kRows * kLineBytes && kHalfBytes <= Target::kPanelBytes);

  const bool along_depth = from.access.major == Major::depth;
  const std::int64_t line_stride = from.matrix.stride[along_depth ? kRowAxis : kColumnAxis];
  const std::int64_t element_stride = from.matrix.stride[along_depth ? kColumnAxis : kRowAxis];
  std::uint32_t own = threadIdx.x * 4;
  device::pin(own);  // or every address would be kept in registers from step to step

  std::uint32_t elements[2][kPasses][kPerWord];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto first = Target::element_at(from.access.major, half * kHalfBytes + own, sizeof(Bits));
    const int row = from.rows.template at<Target::kRows>(first.row);
    const int depth = first_depth + first.depth;
    const int lines = along_depth ? from.rows.end - row : from.depth - depth;
    const int width = along_depth ? from.depth - depth : from.rows.end - row;
#pragma unroll
    for (int e = 0; e < kPerWord; ++e) {
      const Bits* source = from.matrix.template at<Bits>(from.batch[0], from.batch[1], row, depth) +
                           e * element_stride;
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
        device::shared_address(&to) + Target::swizzled(Major::rows, i * kPassBytes + own)) = word;
  }
}

// Whichever of the two the operand allows. Steps come in order.
template <typename Target, int kThreads>
class Loader {
 public:
  __device__ Loader(const Window& from, int step_depth)
      : from_(from), copier_(from, step_depth), step_depth_(step_depth) {}

  __device__ void load(int step, Target& to) {
    if (from_.access.aligned) return copier_.copy_next(to);
    if (from_.element_bytes() == 1)
      return gather<std::uint8_t, kThreads>(from_, step * step_depth_, to);
    gather<std::uint16_t, kThreads>(from_, step * step_depth_, to);
  }

 private:
  Window from_;
  Copier<Target, kThreads> copier_;
  int step_depth_;
};

}  // namespace merganser::matmul::portable
