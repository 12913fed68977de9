#pragma once

#include <cmath>
#include <string_view>

#include "core/check.h"

namespace merganser {

// For an eps, or the weight of a term.
inline float check_not_negative(const Check& check, std::string_view name, double value) {
  check.that(value >= 0 && std::isfinite(value), name,
             "expected a finite number of at least 0, got ", value);
  return static_cast<float>(value);
}

}  // namespace merganser
