// A thread keeps its columns and walks down the rows, so that their sums stay in registers.
#include <bit>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "gemm/dense/gradient_pass.h"
#include "gemm/epilogue/activations.cuh"

namespace merganser::matmul {
namespace {

using Rows = GradientPass::Rows;

constexpr int kThreads = 256;

struct Row {
  unsigned batch;
  unsigned row;
};

// The two ways to reach memory. Neither waits for a load until its values are used.
template <typename T>
struct ByVector {
  static constexpr int kWidth = kVectorWidth;
  device::Vector<T> vector{};

  __device__ void load_if(bool condition, const Rows& from, Row at, int column) {
    // With interleaved gates, a thread's two loads share their sectors.
    device::load_aligned_if<device::Reuse::often>(condition, vector,
                                                  from.at<T>(at.batch, at.row) + column);
  }
  [[nodiscard]] __device__ float value(const Rows& /*from*/, int i) const { return vector[i]; }

  template <typename Element>
  __device__ static void store(const Rows& to, Row at, int column, Element&& element) {
    device::store_aligned_if(true, device::Vector<T>::from(element),
                             to.at<T>(at.batch, at.row) + column);
  }
};

struct ByElement {
  static constexpr int kWidth = 1;
  std::uint32_t bits = 0;

  __device__ void load_if(bool condition, const Rows& from, Row at, int column) {
    if (condition) bits = device::load_bits(from, at.batch, at.row, column);
  }
  [[nodiscard]] __device__ float value(const Rows& from, int /*i*/) const {
    return device::bits_to_float(bits, from.dtype);
  }

  template <typename Element>
  __device__ static void store(const Rows& to, Row at, int column, Element&& element) {
    device::store_float(element(0), to, at.batch, at.row, column);
  }
};

// A thread's slice of a row: one access to grad_out, and the one or two of z behind it.
template <typename Access, bool kGated>
class ThreadSlice {
 public:
  static constexpr int kWidth = Access::kWidth;
  static constexpr int kParts = kGated ? 2 : 1;
  using Values = float[kParts * kWidth];

  // Where a part of z starts.
  __device__ static int z_column(const GradientPass& p, int column, int part) {
    if (!kGated) return column;
    return p.layout == GateLayout::interleaved ? 2 * column + part * kWidth
                                               : column + part * p.columns;
  }

  // It loads nothing past the last row.
  __device__ ThreadSlice(const GradientPass& p, unsigned index, int column)
      : at_{p.by_batch_rows.quotient(index), p.by_batch_rows.remainder(index)} {
    const bool inside = index < p.rows;
    grad_out_.load_if(inside, p.grad_out, at_, column);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      z_[part].load_if(inside && p.pre_activation, p.pre_activation, at_,
                       z_column(p, column, part));
    }
  }

  __device__ void pass_on(const GradientPass& p, int column, Values& acc) const {
    Values grad_z;
    differentiate(p, grad_z);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float* const gradient = grad_z + part * kWidth;
      const int first = z_column(p, column, part);
      if (p.grad_pre_activation) {
        Access further;
        further.load_if(true, p.grad_pre_activation, at_, first);
        for_each([&](int i) { gradient[i] += further.value(p.grad_pre_activation, i); });
      }
      for_each([&](int i) { acc[part * kWidth + i] += gradient[i]; });
      if (p.grad_c)
        Access::store(p.grad_c, at_, first, [&](int i) { return p.beta * gradient[i]; });
      if (p.row_scale) {
        const float scale = device::load_float(p.row_scale, at_.batch, at_.row);
        for_each([&](int i) { gradient[i] *= scale; });
      }
      if (p.column_scale)
        for_each(
            [&](int i) { gradient[i] *= device::load_float(p.column_scale, 0, 0, first + i); });
      if (p.grad_acc) Access::store(p.grad_acc, at_, first, [&](int i) { return gradient[i]; });
    }
  }

 private:
  template <typename Visit>
  __device__ static void for_each(Visit&& visit) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) visit(i);
  }

  __device__ void differentiate(const GradientPass& p, Values& grad_z) const {
    const auto z = [&](int i) { return z_[i / kWidth].value(p.pre_activation, i % kWidth); };
    for_each([&](int i) { grad_z[i] = grad_out_.value(p.grad_out, i); });
    if constexpr (kGated) {
      const bool interleaved = p.layout == GateLayout::interleaved;
      Values halves;  // gates and then ups, which become their gradients
      for_each([&](int i) {
        halves[i] = interleaved ? z(2 * i) : z(i);
        halves[kWidth + i] = interleaved ? z(2 * i + 1) : z(kWidth + i);
      });
      with_gated_function(p.activation, p.clamp, [&](auto function) {
        for_each([&](int i) {
          const Dual gate = function.gate(halves[i]);
          const Dual up = function.up(halves[kWidth + i]);
          halves[i] = gate.pass(grad_z[i] * up.value);
          halves[kWidth + i] = up.pass(grad_z[i] * gate.value);
        });
      });
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i)
        grad_z[i] = interleaved ? halves[i % 2 * kWidth + i / 2] : halves[i];
    } else {
      with_function<false>(p.activation, [&](auto function) {
        for_each([&](int i) { grad_z[i] = function.gate(z(i)).pass(grad_z[i]); });
      });
    }
  }

  Row at_;
  Access grad_out_;
  Access z_[kParts];
};

// Threads along x take columns. A group is a row of blocks, and gives one row of `sums`.
template <typename Access, bool kGated>
__global__ void __launch_bounds__(kThreads)
    gemm_gradient_pass_kernel(const __grid_constant__ GradientPass p, const Rows sums) {
  using Slice = ThreadSlice<Access, kGated>;
  constexpr int kWidth = Slice::kWidth;
  const auto column_of = [](unsigned x) -> int { return (blockIdx.x * blockDim.x + x) * kWidth; };

  typename Slice::Values acc{};
  if (const int column = column_of(threadIdx.x); column < p.columns) {
    const unsigned step = gridDim.y * blockDim.y;
    unsigned index = blockIdx.y * blockDim.y + threadIdx.y;
    for (Slice next(p, index, column); index < p.rows; index += step) {
      const Slice current = next;
      next = Slice(p, index + step, column);
      current.pass_on(p, column, acc);
    }
  }
  if (!sums) return;

  __shared__ float shared[Slice::kParts][kThreads * kWidth];  // each is [y][x][kWidth]
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < Slice::kParts * kWidth; ++i)
    shared[i / kWidth][thread * kWidth + i % kWidth] = acc[i];
  __syncthreads();

  const unsigned block_columns = blockDim.x * kWidth;
  const int column = column_of(thread / kWidth);
  if (thread >= block_columns || column >= p.columns) return;
  for (int part = 0; part < Slice::kParts; ++part) {
    float sum = 0;
    for (unsigned y = 0; y < blockDim.y; ++y) sum += shared[part][y * block_columns + thread];
    device::store_float(sum, sums, 0, blockIdx.y,
                        Slice::z_column(p, column, part) + thread % kWidth);
  }
}

template <typename Access>
void launch_kernel(const GradientPass& p, int groups, const Rows& sums, const Context& context) {
  const unsigned accesses = p.columns / Access::kWidth;
  const unsigned width = std::min<unsigned>(std::bit_ceil(accesses), kWarpSize);
  device::launch(
      p.gated ? gemm_gradient_pass_kernel<Access, true> : gemm_gradient_pass_kernel<Access, false>,
      {.blocks = dim3(ceil_div(accesses, width), groups), .threads = dim3(width, kThreads / width)},
      context, p, sums);
}

bool has_whole_vectors(const GradientPass& p) {
  const DType dtype = p.grad_out.dtype;
  const auto suits = [&](const Rows& x) { return !x || (x.dtype == dtype && x.rows_aligned(16)); };
  return size_of(dtype) == 2 && p.columns % kVectorWidth == 0 && suits(p.grad_out) &&
         suits(p.pre_activation) && suits(p.grad_pre_activation) && suits(p.grad_acc) &&
         suits(p.grad_c);
}

}  // namespace

void GradientPass::launch(const Context& context) const {
  if (columns == 0) return;
  const Rows& sums = partial_sums ? partial_sums : grad_bias;
  if (has_whole_vectors(*this)) {
    device::dispatch_16_bit(grad_out.dtype, [&]<typename T>(std::type_identity<T>) {
      launch_kernel<ByVector<T>>(*this, groups(), sums, context);
    });
  } else {
    launch_kernel<ByElement>(*this, groups(), sums, context);
  }
  if (!partial_sums) return;
  // The same kernel adds up the groups' rows, as one group.
  const GradientPass total{.rows = groups(),
                           .by_batch_rows = Divisor(groups()),
                           .columns = z_columns(),
                           .grad_out = partial_sums};
  launch_kernel<ByElement>(total, 1, grad_bias, context);
}

}  // namespace merganser::matmul
