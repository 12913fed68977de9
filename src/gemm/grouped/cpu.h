#pragma once

#include <functional>

#include "gemm/grouped/problem.h"

namespace merganser::matmul::grouped {

// The CPU tier's grouped product, given what runs the dense one of a group.
void multiply_each(const GroupedProduct& grouped, const Fusion& fusion,
                   const std::function<void(int group, const Product&, const Fusion&)>& multiply);

}  // namespace merganser::matmul::grouped
