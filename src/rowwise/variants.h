#pragma once

#include <array>

#include "core/variant.h"

namespace merganser::rowwise {

template <typename Problem>
using Launcher = void (*)(const Problem&, const Context&);

// Every row operator has the same three variants, and each takes any valid call.
template <typename Problem>
constexpr auto row_variants(Launcher<Problem> sm90, Launcher<Problem> sm80, Launcher<Problem> cpu) {
  constexpr auto kNone = [](const Problem&) { return Refusal(); };
  return std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "a row in the registers of up to 16 blocks", kNone, sm90},
      {"sm80", Tier::sm80, "a row in the registers of one block", kNone, sm80},
      {"cpu", Tier::cpu, "a row at a time", kNone, cpu},
  });
}

}  // namespace merganser::rowwise
