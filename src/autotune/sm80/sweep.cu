#include "autotune/machine.h"
#include "device/launch.cuh"

namespace merganser::autotune::on_gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;

__global__ void cache_sweep_kernel(uint4* zeros) {
  uint4* mine = zeros + std::size_t{blockIdx.x} * kThreads * kVectorsPerThread + threadIdx.x;
  unsigned seen = 0;
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const uint4 vector = mine[i * kThreads];
    seen |= vector.x | vector.y | vector.z | vector.w;
  }
  // It never happens, but keeps the loads from being dropped.
  if (seen != 0) mine->x = 0;
}

}  // namespace

void sweep(void* zeros, std::size_t bytes, const Context& context) {
  const auto blocks = static_cast<unsigned>(bytes / (kThreads * kVectorsPerThread * sizeof(uint4)));
  device::launch(cache_sweep_kernel, {.blocks = blocks, .threads = kThreads}, context,
                 static_cast<uint4*>(zeros));
}

}  // namespace merganser::autotune::on_gpu
