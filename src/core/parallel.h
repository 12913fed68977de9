#pragma once

#include <cstdint>
#include <functional>

namespace merganser {

// Calls body(0) ... body(count - 1) on up to one thread per core, and rethrows the first exception.
// `cost` is a rough count of operations in all calls; small jobs stay on the calling thread.
// Not OpenMP: a second runtime in the process clashes with PyTorch's.
void parallel_for(std::int64_t count, double cost, const std::function<void(std::int64_t)>& body);

}  // namespace merganser
