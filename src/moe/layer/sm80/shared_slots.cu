#include "device/launch.cuh"
#include "moe/layer/shared_slots.h"

namespace merganser::moe_layer {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    moe_shared_slots_kernel(const __grid_constant__ SharedSlots p) {
  const int slot = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (slot < p.slots()) p(slot);
}

}  // namespace

void SharedSlots::launch(const Context& context) const {
  if (slots() == 0) return;
  device::launch(moe_shared_slots_kernel, {dim3(ceil_div(slots(), kThreads)), kThreads}, context,
                 *this);
}

}  // namespace merganser::moe_layer
