#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace merganser {

// Divides numbers below 2^31 by a multiplication and a shift. A GPU's own division takes about
// twenty instructions.
class Divisor {
 public:
  // Zero counts as one.
  explicit constexpr Divisor(unsigned divisor = 1)
      : divisor_(std::max(divisor, 1U)),
        shift_(31 + std::bit_width(divisor_ - 1)),
        multiplier_(ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, divisor_)) {}

  [[nodiscard]] MERGANSER_HOST_DEVICE unsigned quotient(unsigned value) const {
    return std::uint64_t{value} * multiplier_ >> shift_;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE unsigned remainder(unsigned value) const {
    return value - quotient(value) * divisor_;
  }

 private:
  unsigned divisor_;
  unsigned shift_;
  unsigned multiplier_;
};

}  // namespace merganser
