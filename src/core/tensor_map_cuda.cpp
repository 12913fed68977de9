#include <cudaTypedefs.h>

#include <algorithm>
#include <span>

#include "core/cuda_status.h"
#include "core/driver.h"
#include "core/gpu.h"
#include "core/tensor_map.h"
#include "core/text.h"
#include "merganser/error.h"

namespace merganser::gpu {
namespace {

CUtensorMapDataType element_type(int bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_mode(Swizzle swizzle) {
  if (swizzle == Swizzle::none) return CU_TENSOR_MAP_SWIZZLE_NONE;
  return swizzle == Swizzle::rows_of_64_bytes ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_128B;
}

// On Blackwell, a driver may set bit 85 of the map of a tensor under 128 KB, which then faults at
// random. The known issues of driver 595.71.05 prescribe clearing it.
void mend_for_blackwell(CUtensorMap& map, std::span<const cuuint64_t> sizes,
                        const cuuint64_t* strides) {
  cuuint64_t least_bytes = sizes[0];
  for (std::size_t axis = 1; axis < sizes.size(); ++axis)
    least_bytes += (sizes[axis] - 1) * strides[axis - 1];
  if (least_bytes < 128 << 10) map.opaque[1] &= ~(cuuint64_t{1} << 21);
}

}  // namespace

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* steps,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion fetch, CUtensorMapFloatOOBfill fill) {
  static const auto encode =
      driver::find_as<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled", 12000);
  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  // The driver needs a context, which a new thread lacks.
  const DeviceGuard guard(Device::cuda(device));

  const CUresult status =
      encode(map, type, rank, data, sizes, strides, box, steps, interleave, swizzle, fetch, fill);
  if (status != CUDA_SUCCESS) {
    throw CudaError(concat("cuTensorMapEncodeTiled failed with code ", status, " for sizes [",
                           join(std::span(sizes, rank)), "] and byte strides [",
                           join(std::span(strides, rank - 1)), "], innermost first"));
  }
  if (const int generation = device_info(device).capability / 10;
      generation >= 10 && generation <= 12)
    mend_for_blackwell(*map, {sizes, rank}, strides);
  return status;
}

CUtensorMap make_tensor_map(const View<4>& view, std::array<std::int64_t, 4> shape,
                            std::array<int, 4> box, Swizzle swizzle, Fetch fetch) {
  constexpr int kRank = 4;
  const int bytes = size_of(view.dtype);

  // The driver counts axes from the innermost.
  std::array<cuuint64_t, kRank> sizes{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box_sizes{};
  const std::array<cuuint32_t, kRank> steps{1, 1, 1, 1};
  for (int axis = 0; axis < kRank; ++axis) {
    sizes[kRank - 1 - axis] = shape[axis];
    strides[kRank - 1 - axis] = view.stride[axis] * bytes;
    box_sizes[kRank - 1 - axis] = box[axis];
  }

  CUtensorMap map;
  encode_tensor_map(&map, element_type(bytes), kRank, view.data, sizes.data(), &strides[1],
                    box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle_mode(swizzle),
                    fetch == Fetch::bytes_256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                              : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace merganser::gpu
