#pragma once

#include "core/operator.h"
#include "merganser/rowwise.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<GateActivation> =
    std::to_array<std::string_view>({"silu", "sigmoid"});

}  // namespace merganser
