#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/gpu.h"
#include "merganser/context.h"
#include "merganser/error.h"

namespace merganser {

// Why a variant cannot run a call; nothing if it can.
using Refusal = std::optional<std::string>;

// The hardware that a variant is written for. The sm120 tier is built for Hopper too, to be tested.
enum class Tier : std::uint8_t { cpu, sm80, sm90, sm100, sm120 };

// No card has run such a variant, so it is chosen only by name.
constexpr bool is_opt_in(Tier tier) { return tier == Tier::sm100; }

MERGANSER_API Refusal tier_refusal(Tier tier, const DeviceInfo& device);

// One way to run an operator. `Problem` is the operator's checked arguments.
template <typename Problem>
struct Variant {
  std::string_view name;
  Tier tier;
  std::string_view summary;
  Refusal (*refusal)(const Problem&);  // null if it takes every call
  void (*launch)(const Problem&, const Context&);
};

// The variant called `wanted`, or else the first that can run the problem.
template <typename Problem>
const Variant<Problem>& select_variant(std::string_view op,
                                       std::span<const Variant<Problem>> variants,
                                       std::optional<std::string_view> wanted,
                                       const Problem& problem, const DeviceInfo& device) {
  const auto refusal_of = [&](const Variant<Problem>& variant) {
    Refusal refusal = tier_refusal(variant.tier, device);
    return refusal || variant.refusal == nullptr ? refusal : variant.refusal(problem);
  };
  const auto is_candidate = [&](const Variant<Problem>& variant) {
    return wanted ? variant.name == *wanted : !is_opt_in(variant.tier);
  };
  const bool on_cpu = device.device.type == DeviceType::cpu;
  for (const auto& variant : variants) {
    if (is_candidate(variant) && (variant.tier == Tier::cpu) == on_cpu && !refusal_of(variant))
      return variant;
  }
  std::vector<std::string> reasons;
  for (const auto& variant : variants) {
    if (is_candidate(variant))
      reasons.push_back(concat(variant.name, " ", refusal_of(variant).value_or("")));
  }
  throw Unsupported(concat("[", op, "] ", wanted ? "implementation" : "no variant can run this",
                           ": ", join(reasons, "; ")));
}

}  // namespace merganser

// A kernel's launcher, or null in a build that leaves its tier out and so never selects it.
#ifdef MERGANSER_WITH_SM80
#define MERGANSER_IF_SM80(launcher) launcher
#else
#define MERGANSER_IF_SM80(launcher) nullptr
#endif
#ifdef MERGANSER_WITH_SM90
#define MERGANSER_IF_SM90(launcher) launcher
#else
#define MERGANSER_IF_SM90(launcher) nullptr
#endif
#ifdef MERGANSER_WITH_SM100
#define MERGANSER_IF_SM100(launcher) launcher
#else
#define MERGANSER_IF_SM100(launcher) nullptr
#endif
#ifdef MERGANSER_WITH_SM120
#define MERGANSER_IF_SM120(launcher) launcher
#else
#define MERGANSER_IF_SM120(launcher) nullptr
#endif
