#pragma once

#include <cstddef>

#include "merganser/tensor.h"

namespace merganser {

/// Where a call runs. Operators keep no state of their own between calls.
struct Context {
  /// Holds every operand. It need not be the thread's current device.
  Device device;
  /// A `cudaStream_t`; null is the default stream. The CPU ignores it and returns when done.
  void* stream = nullptr;
  /// Scratch memory on `device`, aligned to 16 bytes, of the operator's `*_workspace_size`.
  /// It may hold anything, and calls that can overlap in time need one each.
  void* workspace = nullptr;
  std::size_t workspace_size = 0;
};

}  // namespace merganser
