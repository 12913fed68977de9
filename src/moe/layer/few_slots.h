#pragma once

#include "gemm/gemv/problem.h"

namespace merganser::moe_layer {

// The layer for a few tokens, in two launches and with no sort. See docs/grouped-kernel.md.
struct FewSlots {
  matmul::gemv::Gemv gate_up;
  matmul::gemv::Gemv down;

  // Whether the kernel takes it, and is then faster than sorting.
  [[nodiscard]] bool pays() const;
};

}  // namespace merganser::moe_layer
