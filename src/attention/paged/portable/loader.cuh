#pragma once

#include <cstdint>

#include "attention/paged/gather.cuh"
#include "attention/paged/portable/layout.cuh"

namespace merganser::attention::paged::portable {

// Copies a piece's blocks to shared memory, with zeros for every key outside the piece.
template <typename L>
class Loader {
 public:
  __device__ Loader(const Problem& problem, const Piece& piece)
      : problem_(problem),
        finder_(problem, piece, first_key() + row_to_find<kWarpKeys, L::kRowBytes>()) {}

  __device__ void start_next_block(std::uint32_t stage) {
    const KeyRows rows = finder_.next(L::kElementBytes);
    copy(stage, rows.key, L::kLatent ? L::kKeySize : problem_.key_size);
    if constexpr (!L::kLatent) copy(stage + L::kValueOffset, rows.value, problem_.value_size);
  }

 private:
  static constexpr int kWarpKeys = L::kKeys / L::kWarps;

  __device__ static int first_key() {
    return static_cast<int>(threadIdx.x / kWarpSize) * kWarpKeys;
  }

  __device__ static void copy(std::uint32_t matrix, std::uint64_t own_row, int size) {
    gather_rows<kWarpKeys, L::kRowBytes, Placement{L::kPitch}>(matrix + first_key() * L::kPitch,
                                                               own_row, size * L::kElementBytes);
  }

  const Problem& problem_;
  KeyFinder<L::kKeys, L::kLatent> finder_;
};

}  // namespace merganser::attention::paged::portable
