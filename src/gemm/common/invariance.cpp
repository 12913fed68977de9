#include "gemm/common/invariance.h"

#include <span>

#include "core/view.h"
#include "gemm/common/axes.h"

namespace merganser::matmul {

Refusal InvariantRows::gpu_refusal(bool uses_tma) const {
  if (rows_.numel() == 0) return {};
  if (const std::int64_t bytes = columns_of(rows_) * size_of(rows_.dtype); bytes % 16 != 0) {
    if (!uses_tma) return {};
    return concat("with batch_invariant, needs the rows of ", name_,
                  " to be a multiple of 16 bytes long, got ", bytes);
  }
  View<Tensor::kMaxRank> view;
  view.data = rows_.data;
  view.dtype = rows_.dtype;
  for (int axis = 1; axis <= Tensor::kMaxRank; ++axis)
    view.stride[Tensor::kMaxRank - axis] = stride_along(rows_, axis);
  if (tma_can_address(view)) return {};
  return concat("with batch_invariant, needs the rows of ", name_,
                " to be contiguous and aligned to 16 bytes, got strides [",
                join(std::span(rows_.strides).first(rows_.rank)), "] at ", rows_.data);
}

}  // namespace merganser::matmul
