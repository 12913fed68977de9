#pragma once

#include "attention/dense/problem.h"
#include "device/async_copy.cuh"
#include "device/global_memory.cuh"
#include "device/mma.cuh"
#include "device/shared_tile.cuh"

// Tokens of one head in shared memory, and a warp's products with them.
namespace merganser::attention::dense::portable {

using device::kTile;
using device::PackedTile;
using device::Tile;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelTiles = kPanelColumns / kTile;

// The most that a block can have on every card.
inline constexpr int kMaxSharedBytes = 99 << 10;

// One head of a [B, T, H, D] tensor.
template <typename T>
struct Head {
  T* data;
  std::int64_t stride;
  int columns;

  __device__ Head(const View<4>& view, int batch, int head, int columns)
      : data(view.at<T>(batch, 0, head)), stride(view.stride[1]), columns(columns) {}

  [[nodiscard]] __device__ Head from_column(int first) const {
    Head rest = *this;
    rest.data += first;
    rest.columns -= first;
    return rest;
  }
};

// kRows tokens, padded with zeros to kColumns, in panels that lie side by side.
template <typename T, int kRows, int kColumns>
struct alignas(1024) Operand {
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
  __device__ __forceinline__ void load(const Head<T>& from, int first, Range wanted) {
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
          device::async_copy::start<16>(own + offset(panel, down), source + across,
                                        inside ? 16 : 0);
      }
    }
  }

  // The three ways in which `mma` takes the tile at a row and in a panel: as a, as b, and as a b
  // that is summed along the tokens.
  __device__ PackedTile<T> left(int row, int panel, int tile) {
    return device::load_tile<T>(panels[panel].lane_address(row, tile * kTile));
  }
  // mma needs each half of b in neighbouring registers, so the middle quarters load swapped.
  __device__ PackedTile<T> right(int row, int panel, int tile) {
    const unsigned lane = device::lane_index();
    const unsigned own = (lane % 8 + lane / 16 * 8) * kRowBytes + (lane / 8 % 2 ^ lane % 8) * 16;
    const auto swapped = device::load_tile<T>(device::shared_address(this) + offset(panel, row) +
                                              (own ^ tile * kTile * sizeof(T)));
    return {{swapped.x[0], swapped.x[2], swapped.x[1], swapped.x[3]}};
  }
  __device__ PackedTile<T> transposed(int row, int panel, int tile) {
    return device::load_tile_transposed<T>(panels[panel].lane_address(row, tile * kTile));
  }

  // By a warp: writes its sums as the tokens from `first` on, as far as they are `wanted`. They
  // pass through its rows of this operand, from `top`, so that memory sees whole lines.
  template <int kDown, int kAcross>
  __device__ __forceinline__ void store(const Tile (&sums)[kDown][kAcross], int top,
                                        const Head<T>& to, int first, Range wanted) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int across = i % kAcross;
      const auto packed = device::pack<T>(sums[i / kAcross][across]);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        std::uint16_t* const pair = panels[across / kPanelTiles].at(
            top + i / kAcross * kTile + device::tile_row(quarter % 2),
            across % kPanelTiles * kTile + device::tile_column(quarter / 2 * 2));
        *reinterpret_cast<std::uint32_t*>(pair) = packed.x[quarter];
      }
    }
    __syncwarp();
#pragma unroll 2
    for (int row = device::lane_index() / kLanesPerRow; row < kDown * kTile;
         row += kWarpSize / kLanesPerRow) {
#pragma unroll
      for (int panel = 0; panel < kAcross / kPanelTiles; ++panel) {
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

// sums += a b^T over so many columns, for the rows of a from `top` and all those of b.
template <int kDown, int kAcross, typename A, typename B>
__device__ __forceinline__ void add_dot_products(Tile (&sums)[kDown][kAcross], A& a, int top, B& b,
                                                 int columns) {
#pragma unroll
  for (int panel = 0; panel < A::kPanels; ++panel) {
    if (panel > 0 && !A::uses(panel, columns)) break;
#pragma unroll
    for (int tile = 0; tile < kPanelTiles; ++tile) {
      PackedTile<typename A::Element> left[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) left[i] = a.left(top + i * kTile, panel, tile);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const auto right = b.right(j * kTile, panel, tile);
#pragma unroll
        for (int i = 0; i < kDown; ++i) device::mma(sums[i][j], left[i], right);
      }
    }
  }
}

// sums += weights b, for the panels of b from `first_panel` on. b has so many columns.
template <int kDown, int kAcross, int kDeep, typename T, typename B>
__device__ __forceinline__ void add_weighted_rows(Tile (&sums)[kDown][kAcross],
                                                  const PackedTile<T> (&weights)[kDown][kDeep],
                                                  B& b, int columns, int first_panel = 0) {
#pragma unroll
  for (int panel = 0; panel < kAcross / kPanelTiles; ++panel) {
    if (!B::uses(first_panel + panel, columns)) break;
#pragma unroll
    for (int deep = 0; deep < kDeep; ++deep) {
#pragma unroll
      for (int tile = 0; tile < kPanelTiles; ++tile) {
        const auto right = b.transposed(deep * kTile, first_panel + panel, tile);
#pragma unroll
        for (int i = 0; i < kDown; ++i)
          device::mma(sums[i][panel * kPanelTiles + tile], weights[i][deep], right);
      }
    }
  }
}

template <typename T, int kDown, int kAcross>
__device__ __forceinline__ void pack(PackedTile<T> (&packed)[kDown][kAcross],
                                     const Tile (&tiles)[kDown][kAcross]) {
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i)
    packed[i / kAcross][i % kAcross] = device::pack<T>(tiles[i / kAcross][i % kAcross]);
}

// Until all the block's copies have arrived, and all its warps are here.
__device__ inline void await_loads() {
  device::async_copy::wait_all();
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

}  // namespace merganser::attention::dense::portable
