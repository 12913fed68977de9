#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/view.h"

namespace merganser::gpu {

// How a box lies in shared memory: densely, or as a SwizzledMatrix.
enum class Swizzle : std::uint8_t { none, rows_of_128_bytes };

// Describes a tensor to the TMA unit, which then moves `box`-shaped tiles and reads zeros outside
// `shape`. Axes are outermost first. `view` must pass tma_can_address.
CUtensorMap make_tensor_map(const View<4>& view, std::array<std::int64_t, 4> shape,
                            std::array<int, 4> box, Swizzle swizzle);

}  // namespace merganser::gpu
