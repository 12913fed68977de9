#pragma once

#include "attention/dense/problem.h"
#include "device/global_memory.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/sm80/mma.cuh"
#include "device/smem_tile.cuh"

// Tokens of one head in shared memory, and a warp's products with them.
namespace merganser::attention::dense::sm80 {

using device::AccFragment;
using device::kFragmentSize;
using device::OperandFragment;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelFragments = kPanelColumns / kFragmentSize;

// The most that a block can have on every card.
inline constexpr int kMaxSharedBytes = 99 << 10;

// One head of a [B, T, H, D] tensor.
template <typename T>
struct HeadView {
  T* data;
  std::int64_t stride;
  int columns;

  __device__ HeadView(const View<4>& view, int batch, int head, int columns)
      : data(view.at<T>(batch, 0, head)), stride(view.stride[1]), columns(columns) {}

  [[nodiscard]] __device__ HeadView from_column(int first) const {
    HeadView rest = *this;
    rest.data += first;
    rest.columns -= first;
    return rest;
  }
};

// kRows tokens, padded with zeros to kColumns, in panels that lie side by side.
template <typename T, int kRows, int kColumns>
struct alignas(1024) SmemOperand {
  using Element = T;
  static constexpr int kPanels = kColumns / kPanelColumns;

  device::SwizzledMatrix<kRows> panels[kPanels];

  // Only the widest operand can have a panel of nothing but padding that is worth a branch. Such a
  // panel is neither loaded nor multiplied.
  __device__ static bool uses(int panel, int columns) {
    return kPanels <= 2 || panel * kPanelColumns < columns;
  }

  // By the whole block: starts to copy the tokens from `first` on. Those outside `wanted` are not
  // read, and become zero.
  __device__ __forceinline__ void load(const HeadView<T>& from, int first, Range wanted) {
    constexpr int kRowsPerPass = kThreads / kLanesPerRow;
    const auto row = static_cast<int>(threadIdx.x / kLanesPerRow);
    const std::uint32_t own = device::shared_address(panels[0].at(row, lane_column()));
    const T* source = from.data + (first + row) * from.stride + lane_column();
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsPerPass, source += kRowsPerPass * from.stride) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int across = panel * kPanelColumns;
        const bool inside =
            wanted.contains(first + row + down) && lane_column() + across < from.columns;
        if (uses(panel, from.columns))
          device::cp_async::copy<16>(own + offset(panel, down), source + across, inside ? 16 : 0);
      }
    }
  }

  // The three ways in which `mma` takes the fragment at a row and in a panel: as A, as a K-major B,
  // and as a B whose k runs along the tokens.
  __device__ OperandFragment<T> left(int row, int panel, int fragment) {
    return device::ldmatrix<T>(panels[panel].lane_address(row, fragment * kFragmentSize));
  }
  // mma needs each half of b in neighbouring registers, so the middle quarters load swapped.
  __device__ OperandFragment<T> right(int row, int panel, int fragment) {
    const unsigned lane = device::lane_index();
    const unsigned own = (lane % 8 + lane / 16 * 8) * kRowBytes + (lane / 8 % 2 ^ lane % 8) * 16;
    const auto swapped = device::ldmatrix<T>(device::shared_address(this) + offset(panel, row) +
                                             (own ^ fragment * kFragmentSize * sizeof(T)));
    return {{swapped.x[0], swapped.x[2], swapped.x[1], swapped.x[3]}};
  }
  __device__ OperandFragment<T> transposed(int row, int panel, int fragment) {
    return device::ldmatrix_transposed<T>(
        panels[panel].lane_address(row, fragment * kFragmentSize));
  }

  // The epilogue, by a warp: writes its accumulator as the tokens from `first` on, as far as they
  // are `wanted`. It is staged in the warp's rows of this operand, from `top`, so that the stores
  // coalesce.
  template <int kFragmentsM, int kFragmentsN>
  __device__ __forceinline__ void store(const AccFragment (&acc)[kFragmentsM][kFragmentsN], int top,
                                        const HeadView<T>& to, int first, Range wanted) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFragmentsM * kFragmentsN; ++i) {
      const int across = i % kFragmentsN;
      const auto packed = device::pack<T>(acc[i / kFragmentsN][across]);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        std::uint16_t* const pair = panels[across / kPanelFragments].at(
            top + i / kFragmentsN * kFragmentSize + device::fragment_row(quarter % 2),
            across % kPanelFragments * kFragmentSize + device::fragment_column(quarter / 2 * 2));
        *reinterpret_cast<std::uint32_t*>(pair) = packed.x[quarter];
      }
    }
    __syncwarp();
#pragma unroll 2
    for (int row = device::lane_index() / kLanesPerRow; row < kFragmentsM * kFragmentSize;
         row += kWarpSize / kLanesPerRow) {
#pragma unroll
      for (int panel = 0; panel < kFragmentsN / kPanelFragments; ++panel) {
        const int column = panel * kPanelColumns + lane_column();
        device::store_if(wanted.contains(first + row) && column < to.columns,
                         to.data + (first + row) * to.stride + column,
                         *reinterpret_cast<uint4*>(panels[panel].at(top + row, lane_column())));
      }
    }
  }

 private:
  static constexpr int kLanesPerRow = kPanelColumns / kVectorWidth;
  static constexpr int kRowBytes = kPanelColumns * sizeof(T);

  __device__ static int lane_column() { return device::lane_index() % kLanesPerRow * kVectorWidth; }
  __device__ static int offset(int panel, int row) { return (panel * kRows + row) * kRowBytes; }
};

// acc += a b^T over so many columns, for the rows of a from `top` and all those of b.
template <int kFragmentsM, int kFragmentsN, typename A, typename B>
__device__ __forceinline__ void mma_abt(AccFragment (&acc)[kFragmentsM][kFragmentsN], A& a, int top,
                                        B& b, int columns) {
#pragma unroll
  for (int panel = 0; panel < A::kPanels; ++panel) {
    if (panel > 0 && !A::uses(panel, columns)) break;
#pragma unroll
    for (int fragment = 0; fragment < kPanelFragments; ++fragment) {
      OperandFragment<typename A::Element> left[kFragmentsM];
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i)
        left[i] = a.left(top + i * kFragmentSize, panel, fragment);
#pragma unroll
      for (int j = 0; j < kFragmentsN; ++j) {
        const auto right = b.right(j * kFragmentSize, panel, fragment);
#pragma unroll
        for (int i = 0; i < kFragmentsM; ++i) device::mma(acc[i][j], left[i], right);
      }
    }
  }
}

// acc += a b, for the panels of b from `first_panel` on. b has so many columns.
template <int kFragmentsM, int kFragmentsN, int kFragmentsK, typename T, typename B>
__device__ __forceinline__ void mma_ab(AccFragment (&acc)[kFragmentsM][kFragmentsN],
                                       const OperandFragment<T> (&a)[kFragmentsM][kFragmentsK],
                                       B& b, int columns, int first_panel = 0) {
#pragma unroll
  for (int panel = 0; panel < kFragmentsN / kPanelFragments; ++panel) {
    if (!B::uses(first_panel + panel, columns)) break;
#pragma unroll
    for (int k = 0; k < kFragmentsK; ++k) {
#pragma unroll
      for (int fragment = 0; fragment < kPanelFragments; ++fragment) {
        const auto right = b.transposed(k * kFragmentSize, first_panel + panel, fragment);
#pragma unroll
        for (int i = 0; i < kFragmentsM; ++i)
          device::mma(acc[i][panel * kPanelFragments + fragment], a[i][k], right);
      }
    }
  }
}

template <typename T, int kFragmentsM, int kFragmentsN>
__device__ __forceinline__ void pack(OperandFragment<T> (&packed)[kFragmentsM][kFragmentsN],
                                     const AccFragment (&fragments)[kFragmentsM][kFragmentsN]) {
#pragma unroll
  for (int i = 0; i < kFragmentsM * kFragmentsN; ++i)
    packed[i / kFragmentsN][i % kFragmentsN] =
        device::pack<T>(fragments[i / kFragmentsN][i % kFragmentsN]);
}

// Until all the block's copies have arrived, and all its warps are here.
__device__ inline void await_loads() {
  device::cp_async::wait_all();
  __syncthreads();
}

// Calls visit(std::type_identity<T>{}, std::integral_constant<int, size>{}) with the dtype and the
// compiled size that holds both head sizes.
template <typename Visit>
void dispatch(const Inputs& inputs, Visit&& visit) {
  device::dispatch_16_bit(inputs.q.dtype, [&](auto type) {
    const int size = std::max(inputs.head_size, inputs.value_size);
    if (size <= 64) return visit(type, std::integral_constant<int, 64>{});
    if (size <= 128) return visit(type, std::integral_constant<int, 128>{});
    visit(type, std::integral_constant<int, kMaxHeadSize>{});
  });
}

}  // namespace merganser::attention::dense::sm80
