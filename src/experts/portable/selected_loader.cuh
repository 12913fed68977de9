#pragma once

#include "device/global_memory.cuh"
#include "experts/portable/plan.h"
#include "gemm/portable/loaders.cuh"
#include "routing/rows/problem.h"

namespace merganser::experts::portable {

// The place in memory behind one along the cut axis, or -1.
__device__ inline int source_of(const Selection& selection, int place) {
  return routing::index_below(selection.source_rows, selection.indices, place);
}

// matmul::portable::Loader for an operand whose cut axis goes through a Selection.
template <typename Target, int kThreads>
class SelectedLoader {
  using Window = matmul::portable::Window;
  static constexpr int kPieceBytes = matmul::portable::kPieceBytes;
  static constexpr int kPieces = sizeof(Target) / (kThreads * kPieceBytes);

 public:
  __device__ SelectedLoader(const Window& from, const Selection& selection, int step_depth)
      : from_(from), selection_(selection), step_depth_(step_depth) {}

  __device__ void load(int step, Target& to) {
    if (from_.access.aligned) return copy_pieces(step, to);
    copy_elements(step, to);
  }

 private:
  // An element, by its place along the cut axis within the group's window, and across it.
  struct Element {
    int along;
    int across;
  };

  [[nodiscard]] __device__ Element element_at(int step, unsigned offset) const {
    const auto in_tile = Target::element_at(from_.access.major, offset, from_.element_bytes());
    const int row = from_.rows.template at<Target::kRows>(in_tile.row);
    const int depth = step * step_depth_ + in_tile.depth;
    return selection_.along_depth ? Element{depth, row} : Element{row, depth};
  }

  [[nodiscard]] __device__ Element end() const {
    return selection_.along_depth ? Element{from_.depth, from_.rows.end}
                                  : Element{from_.rows.end, from_.depth};
  }

  [[nodiscard]] __device__ int source(int along) const {
    return along < end().along ? source_of(selection_, from_.batch[0] + along) : -1;
  }

  [[nodiscard]] __device__ const char* address(int source, int across) const {
    const std::int64_t offset = selection_.along_depth ? from_.matrix.offset(0, 0, across, source)
                                                       : from_.matrix.offset(0, 0, source, across);
    return static_cast<const char*>(from_.matrix.data) + offset * from_.element_bytes();
  }

  [[nodiscard]] __device__ std::uint32_t destination(Target& to, unsigned offset) const {
    return device::shared_address(&to) + Target::swizzled(from_.access.major, offset);
  }

  __device__ static unsigned piece_offset(int i) {
    return (i * kThreads + threadIdx.x) * kPieceBytes;
  }

  // An aligned operand is contiguous across the cut, so each piece has one index.
  __device__ void copy_pieces(int step, Target& to) {
    if (step == 0 || selection_.along_depth) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        sources_[i] = source(element_at(step, piece_offset(i)).along);
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int across = element_at(step, piece_offset(i)).across;
      const int inside = sources_[i] < 0 ? 0 : min(max(end().across - across, 0), kPieceBytes);
      device::async_copy::start<kPieceBytes>(destination(to, piece_offset(i)),
                                             address(sources_[i], across),
                                             min(inside * from_.element_bytes(), kPieceBytes));
    }
    const int next = (step + 1) * step_depth_ + static_cast<int>(threadIdx.x);
    if (selection_.along_depth && threadIdx.x < step_depth_ && next < from_.depth) {
      const View<1>& indices = selection_.indices;
      device::prefetch_to_l1(static_cast<const char*>(indices.data) +
                             indices.offset(from_.batch[0] + next) * size_of(indices.dtype));
    }
  }

  __device__ void copy_elements(int step, Target& to) const {
    const int bytes = from_.element_bytes();
#pragma unroll 1
    for (unsigned offset = threadIdx.x * bytes; offset < sizeof(Target);
         offset += kThreads * bytes) {
      const auto [along, across] = element_at(step, offset);
      const int place = across < end().across ? source(along) : -1;
      const auto copy = [&]<typename Bits>(Bits zero) {
        *device::shared_pointer<Bits>(destination(to, offset)) =
            place < 0 ? zero : *reinterpret_cast<const Bits*>(address(place, across));
      };
      bytes == 1 ? copy(std::uint8_t{0}) : copy(std::uint16_t{0});
    }
  }

  Window from_;
  const Selection& selection_;
  int step_depth_;
  int sources_[kPieces]{};
};

}  // namespace merganser::experts::portable
