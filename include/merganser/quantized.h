#pragma once

#include <cstdint>

namespace merganser {

enum class WeightFormat : std::uint8_t { int4, mxfp4, nvfp4, int8, fp8 };

}  // namespace merganser
