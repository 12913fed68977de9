#pragma once

#include "core/row_index.h"
#include "device/global_memory.cuh"
#include "gemm/grouped/sm80/config.h"
#include "gemm/mainloop/sm80/producer.cuh"

namespace merganser::matmul::grouped::sm80 {

// The row in memory behind an entry of the ragged axis, or -1.
__device__ inline int source_of(const Gather& gather, int place) {
  return index_below(gather.source_rows, gather.indices, place);
}

// The dense Loader, for an operand whose ragged axis goes through a Gather.
template <typename Target, int kThreads>
class GatherLoader {
  static constexpr int kVectors = sizeof(Target) / (kThreads * kVectorBytes);

 public:
  __device__ GatherLoader(const OperandView& from, const Gather& gather, int tile_k)
      : from_(from), gather_(gather), tile_k_(tile_k) {}

  __device__ void load(int k_tile, Target& to) {
    if (from_.access.aligned) return copy_vectors(k_tile, to);
    copy_elements(k_tile, to);
  }

 private:
  // An element, by its index along the ragged axis within the group, and across it.
  struct Element {
    int along;
    int across;
  };

  [[nodiscard]] __device__ Element element_at(int k_tile, unsigned offset) const {
    const auto in_tile = Target::element_at(from_.access.major, offset, from_.element_bytes());
    const int row = from_.rows.template at<Target::kRows>(in_tile.row);
    const int k = k_tile * tile_k_ + in_tile.k;
    return gather_.along_k ? Element{k, row} : Element{row, k};
  }

  [[nodiscard]] __device__ Element end() const {
    return gather_.along_k ? Element{from_.k, from_.rows.end} : Element{from_.rows.end, from_.k};
  }

  [[nodiscard]] __device__ int source(int along) const {
    return along < end().along ? source_of(gather_, from_.batch[0] + along) : -1;
  }

  [[nodiscard]] __device__ const char* address(int source, int across) const {
    const std::int64_t offset = gather_.along_k ? from_.matrix.offset(0, 0, across, source)
                                                : from_.matrix.offset(0, 0, source, across);
    return static_cast<const char*>(from_.matrix.data) + offset * from_.element_bytes();
  }

  [[nodiscard]] __device__ std::uint32_t destination(Target& to, unsigned offset) const {
    return device::shared_address(&to) + Target::swizzled(from_.access.major, offset);
  }

  __device__ static unsigned vector_offset(int i) {
    return (i * kThreads + threadIdx.x) * kVectorBytes;
  }

  // An aligned operand is contiguous across the ragged axis, so each vector has one index.
  __device__ void copy_vectors(int k_tile, Target& to) {
    if (k_tile == 0 || gather_.along_k) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        sources_[i] = source(element_at(k_tile, vector_offset(i)).along);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int across = element_at(k_tile, vector_offset(i)).across;
      const int inside = sources_[i] < 0 ? 0 : min(max(end().across - across, 0), kVectorBytes);
      device::cp_async::copy<kVectorBytes>(destination(to, vector_offset(i)),
                                           address(sources_[i], across),
                                           min(inside * from_.element_bytes(), kVectorBytes));
    }
    const int next = (k_tile + 1) * tile_k_ + static_cast<int>(threadIdx.x);
    if (gather_.along_k && threadIdx.x < tile_k_ && next < from_.k) {
      const View<1>& indices = gather_.indices;
      device::prefetch_to_l1(static_cast<const char*>(indices.data) +
                             indices.offset(from_.batch[0] + next) * size_of(indices.dtype));
    }
  }

  __device__ void copy_elements(int k_tile, Target& to) const {
    const int bytes = from_.element_bytes();
#pragma unroll 1
    for (unsigned offset = threadIdx.x * bytes; offset < sizeof(Target);
         offset += kThreads * bytes) {
      const auto [along, across] = element_at(k_tile, offset);
      const int place = across < end().across ? source(along) : -1;
      const auto copy = [&]<typename Bits>(Bits zero) {
        *device::shared_pointer<Bits>(destination(to, offset)) =
            place < 0 ? zero : *reinterpret_cast<const Bits*>(address(place, across));
      };
      bytes == 1 ? copy(std::uint8_t{0}) : copy(std::uint16_t{0});
    }
  }

  OperandView from_;
  const Gather& gather_;
  int tile_k_;
  int sources_[kVectors]{};
};

}  // namespace merganser::matmul::grouped::sm80
