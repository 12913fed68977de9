#pragma once

#include <cmath>
#include <string_view>

#include "core/check.h"

namespace merganser {

// For an eps, or the weight of a term.
inline float check_not_negative(const Check& check, std::string_view name, double value) {
  const auto rounded = static_cast<float>(value);
  check.that(value >= 0 && std::isfinite(rounded), name,
             "expected a finite number of at least 0 in float32, got ", value);
  return rounded;
}

}  // namespace merganser
