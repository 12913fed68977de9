#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "merganser/context.h"

// What the autotuner needs of a device. Unlike an operator, it allocates and waits.
namespace merganser::autotune {

using Launch = std::function<void()>;

// Runs the launches in turn, which use the context's stream, and gives the microseconds of each.
using Stopwatch = std::function<std::vector<double>(std::span<const Launch>, const Context&)>;

// By the wall clock on the CPU, and on a GPU between two events and from a cold L2.
Stopwatch stopwatch_for(Device device);

// Between the host and the context's device, either way, and complete on return.
void transfer(void* to, const void* from, std::size_t bytes, const Context& context);

namespace on_gpu {

Stopwatch stopwatch();
void transfer(void* to, const void* from, std::size_t bytes, const Context& context);
// Reads memory that holds zeros, which clears L2 and leaves no dirty line in it.
void sweep(void* zeros, std::size_t bytes, const Context& context);

}  // namespace on_gpu
}  // namespace merganser::autotune
