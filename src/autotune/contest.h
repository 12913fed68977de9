#pragma once

#include <optional>
#include <string>
#include <vector>

#include "autotune/machine.h"
#include "core/dispatch.h"

namespace merganser::autotune {

struct Outcome {
  dispatch::Choice choice{};  // empty if nothing right is clearly faster than the heuristics' own
  std::optional<double> microseconds{};  // none if there was nothing to choose from
  std::optional<double> untuned_microseconds{};
  std::vector<std::string> dropped{};  // what was faster but wrong, and how
};

// Times each way to run a call, on the call's own operands. It writes the outputs and the
// workspace, and puts back what else it changes.
Outcome hold_contest(const dispatch::Request& request, const Context& context,
                     const Stopwatch& stopwatch);

}  // namespace merganser::autotune
