#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "merganser/tensor.h"

// Memory and timing for the demo, alike on the CPU and on a GPU. The library itself does neither.
namespace merganser::demo {

std::shared_ptr<void> allocate(Device device, std::size_t bytes);
void copy(Device device, void* to, const void* from, std::size_t bytes);
double median_seconds(Device device, const std::function<void()>& work);

}  // namespace merganser::demo
