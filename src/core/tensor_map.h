#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/view.h"

namespace merganser::gpu {

// Describes a tensor to the TMA unit, which then moves `box`-shaped tiles and reads zeros outside
// `shape`. Axes are outermost first. Boxes whose rows are 128 bytes land swizzled (see
// device/shared_tile.cuh). `view` must pass tma_can_address.
CUtensorMap make_tensor_map(const View<4>& view, std::array<std::int64_t, 4> shape,
                            std::array<int, 4> box);

}  // namespace merganser::gpu
