#include "core/variant.h"

namespace merganser {

Refusal tier_refusal(Tier tier, const DeviceInfo& device) {
  const bool on_cpu = device.device.type == DeviceType::cpu;
  if (tier == Tier::cpu) {
    if (on_cpu) return {};
    return concat("needs tensors on the CPU, got ", device.device);
  }
  if (on_cpu) return "needs tensors on a GPU, got cpu";

  const bool hopper = tier == Tier::sm90;
  if (hopper ? device.capability != 90 : device.capability < 80) {
    return concat("needs compute capability ", hopper ? "9.0" : "8.0 or later", ", got ",
                  device.capability / 10, ".", device.capability % 10, " (", device.name, ")");
  }
  if (hopper ? gpu::has_hopper_code() : gpu::has_portable_code(device.capability)) return {};
  return concat("is not in this build; add ", device.capability, " to MERGANSER_ARCHS");
}

}  // namespace merganser
