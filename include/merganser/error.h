#pragma once

#include <stdexcept>

#include "merganser/export.h"

namespace merganser {

/// A shape, dtype, device or option is wrong. Thrown before any launch.
class MERGANSER_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The call is well formed, but no variant (or not the one asked for) can run it.
class MERGANSER_API Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The CUDA runtime or driver reported a failure.
class MERGANSER_API CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace merganser
