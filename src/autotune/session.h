#pragma once

#include <functional>
#include <string>
#include <vector>

#include "autotune/machine.h"
#include "core/tuning.h"

// Between `start` and `finish`, the first call of each shape class holds a contest before it runs,
// whatever its thread and its front end. That is how backward passes are found too.
namespace merganser::autotune {

struct Findings {
  std::vector<tuning::Entry> entries;
  std::vector<std::string> warnings;
};

// Throws InvalidArgument if a session is open.
MERGANSER_API void start(std::function<Stopwatch(Device)> make_stopwatch = {});
MERGANSER_API Findings finish();

}  // namespace merganser::autotune
