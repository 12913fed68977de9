#pragma once

#include <cstdint>

#include "delta/decode/state_tile.cuh"
#include "device/async_copy.cuh"
#include "device/warp.cuh"

namespace merganser::delta {

// Shared memory where a tile arrives without holding registers on its way. A thread takes back
// only what it sent for, so it waits for no other.
template <typename Tile>
class Staging {
 public:
  // A barrier must lie between the last `finish` and this.
  __device__ void start(const Pool& pool, std::int64_t slot, int head) {
    Tile::for_each_run(pool, slot, head, 0, [&](int run, bool inside, std::uint64_t address) {
      const std::uint32_t to = device::shared_address(&runs_[run][threadIdx.x]);
      device::async_copy::start<sizeof(Run)>(to, address, inside ? sizeof(Run) : 0);
    });
  }

  __device__ void finish(Tile& tile, const Pool& /*pool*/, std::int64_t /*slot*/, int /*head*/) {
    device::async_copy::wait_all();
#pragma unroll
    for (int run = 0; run < Tile::kRuns; ++run) {
      const Run arrived = runs_[run][threadIdx.x];
      tile.set_run(run, arrived.words);
    }
    tile.widen();
  }

 private:
  struct alignas(4 * Tile::kRunWords) Run {
    std::uint32_t words[Tile::kRunWords];
  };
  Run runs_[Tile::kRuns][Tile::kThreads];
};

// Single elements are too small for cp.async, and go straight to registers.
template <typename Tile>
  requires(!Tile::kHasVectors)
class Staging<Tile> {
 public:
  __device__ void start(const Pool& /*pool*/, std::int64_t /*slot*/, int /*head*/) {}
  __device__ void finish(Tile& tile, const Pool& pool, std::int64_t slot, int head) {
    tile.load(pool, slot, head, 0);
  }
};

}  // namespace merganser::delta
