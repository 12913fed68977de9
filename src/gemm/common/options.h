#pragma once

#include "core/operator.h"
#include "merganser/gemm.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Activation> = std::to_array<std::string_view>(
    {"identity", "relu", "relu_sq", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", "tanh",
     "swiglu_oai", "situ"});

template <>
inline constexpr auto kEnumNames<GateLayout> =
    std::to_array<std::string_view>({"concat", "interleaved"});

}  // namespace merganser
