#include <cudaTypedefs.h>

#include <algorithm>

#include "core/cuda_status.h"
#include "core/tensor_map.h"
#include "core/text.h"
#include "merganser/error.h"

namespace merganser::gpu {
namespace {

// Looked up at run time, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw CudaError("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMapDataType element_type(int bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_mode(Swizzle swizzle) {
  if (swizzle == Swizzle::none) return CU_TENSOR_MAP_SWIZZLE_NONE;
  return swizzle == Swizzle::rows_of_64_bytes ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

CUtensorMap make_tensor_map(const View<4>& view, std::array<std::int64_t, 4> shape,
                            std::array<int, 4> box, Swizzle swizzle, Fetch fetch) {
  static const auto encode = find_encoder();
  // A new thread has no context until it sets a device, and the driver needs one.
  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  check(cudaSetDevice(device), "selecting the device");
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
  const CUresult status =
      encode(&map, element_type(bytes), kRank, view.data, sizes.data(), &strides[1],
             box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(swizzle),
             fetch == Fetch::bytes_256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                       : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw CudaError(concat("cuTensorMapEncodeTiled failed with code ", status, " for shape [",
                           join(shape), "] and strides [", join(view.stride), "]"));
  }
  return map;
}

}  // namespace merganser::gpu
