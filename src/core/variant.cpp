#include "core/variant.h"

namespace merganser {
namespace {

struct Requirement {
  bool met;
  std::string_view capabilities;
};

Requirement requirement(Tier tier, int capability) {
  switch (tier) {
    case Tier::sm90: return {capability == 90, "9.0"};
    case Tier::sm100: return {capability / 10 == 10, "10.x"};
    case Tier::sm120: return {capability == 90 || capability / 10 == 12, "9.0 or 12.x"};
    default: return {capability >= 80, "8.0 or later"};
  }
}

}  // namespace

Refusal tier_refusal(Tier tier, const DeviceInfo& device) {
  const bool on_cpu = device.device.type == DeviceType::cpu;
  if (tier == Tier::cpu) {
    if (on_cpu) return {};
    return concat("needs tensors on the CPU, got ", device.device);
  }
  if (on_cpu) return "needs tensors on a GPU, got cpu";

  const int capability = device.capability;
  if (const auto [met, capabilities] = requirement(tier, capability); !met) {
    return concat("needs compute capability ", capabilities, ", got ", capability / 10, ".",
                  capability % 10, " (", device.name, ")");
  }
  if (!(tier == Tier::sm80 ? gpu::has_portable_code(capability) : gpu::has_own_code(capability)))
    return concat("is not in this build; add ", capability, " to MERGANSER_ARCHS");
#ifndef MERGANSER_WITH_SM100
  if (tier == Tier::sm100) return "is not in this build; set MERGANSER_CUTLASS_DIR";
#endif
  return {};
}

}  // namespace merganser
