#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/view.h"

namespace merganser::gpu {

// How a box lies in shared memory: densely, or with each row's 16-byte pieces permuted, as in a
// SwizzledMatrix.
enum class Swizzle : std::uint8_t { none, rows_of_64_bytes, rows_of_128_bytes };

// How much of a row L2 fetches at once.
enum class Fetch : std::uint8_t { bytes_128, bytes_256 };

// Describes a tensor to the TMA unit, which then moves `box`-shaped tiles and reads zeros outside
// `shape`. Axes are outermost first. `view` must pass tma_can_address.
MERGANSER_API CUtensorMap make_tensor_map(const View<4>& view, std::array<std::int64_t, 4> shape,
                                          std::array<int, 4> box, Swizzle swizzle,
                                          Fetch fetch = Fetch::bytes_128);

// cuTensorMapEncodeTiled, from any thread and with a workaround for Blackwell. A failure throws.
MERGANSER_API CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type,
                                         cuuint32_t rank, void* data, const cuuint64_t* sizes,
                                         const cuuint64_t* strides, const cuuint32_t* box,
                                         const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                         CUtensorMapSwizzle swizzle, CUtensorMapL2promotion fetch,
                                         CUtensorMapFloatOOBfill fill);

}  // namespace merganser::gpu
