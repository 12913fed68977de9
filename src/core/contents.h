#pragma once

#include <cstdint>
#include <vector>

#include "merganser/context.h"
#include "merganser/tensor.h"

namespace merganser {

// An index tensor's entries in row-major order under MERGANSER_CHECK=1, and otherwise none. It
// waits for the stream.
std::vector<std::int64_t> entries_to_check(const Tensor& tensor, const Context& context);

}  // namespace merganser
