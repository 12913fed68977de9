#include "moe/layer/few_slots.h"

namespace merganser::moe_layer {

bool FewSlots::pays() const {
  if (!gate_up.fits() || !down.fits()) return false;
  // In bytes that could be read meanwhile. Sorting takes four more launches, and its float8 tiles
  // are slow to start.
  constexpr double kLaunchBytes = 100e6;
  constexpr double kTileRowBytes = 230;
  const double experts = down.expected_experts();
  constexpr int kMostSlotsOfExpert = 16;  // Past two blocks' worth, tiles are the better fit.
  if (down.slots > kMostSlotsOfExpert * experts) return false;
  const bool is_float8 = down.storage == matmul::gemv::Storage::block_float8;
  const double saved = kLaunchBytes + (is_float8 ? experts * down.weight.rows * kTileRowBytes : 0);
  // Here the weights come slower, and in the second product each slot reads its own.
  const double slower = gate_up.bits() == 4 ? 0.2 : 0.1;
  return slower * experts * (gate_up.bytes() + down.bytes()) +
             (down.slots - experts) * down.bytes() <=
         saved;
}

}  // namespace merganser::moe_layer
