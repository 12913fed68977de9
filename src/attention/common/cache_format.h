#pragma once

#include <cfloat>
#include <cmath>

#include "core/host_device.h"

// How a cache's elements stand for keys and values, for those who write them and those who read.
namespace merganser::attention {

// A key or a value is so many times what the cache holds.
struct Scale {
  float fixed = 1;
  const float* on_device = nullptr;

  // Float8 would hide a zero, by saturating.
  [[nodiscard]] MERGANSER_HOST_DEVICE float value() const {
    if (on_device == nullptr) return fixed;
    return *on_device >= FLT_MIN && *on_device <= FLT_MAX ? *on_device : NAN;
  }
};

// A latent that holds its own scales: float8 values, a float32 for each group of them, and the last
// channels in bfloat16.
struct ScaledRow {
  static constexpr int kChannels = 576;
  static constexpr int kQuantized = 512;
  static constexpr int kGroup = 128;
  static constexpr int kBytes = 656;

  MERGANSER_HOST_DEVICE static constexpr int scale_byte(int channel) {
    return kQuantized + channel / kGroup * 4;
  }
  MERGANSER_HOST_DEVICE static constexpr int wide_byte(int channel) {
    return scale_byte(kQuantized) + (channel - kQuantized) * 2;
  }
};
static_assert(ScaledRow::wide_byte(ScaledRow::kChannels) == ScaledRow::kBytes);

}  // namespace merganser::attention
