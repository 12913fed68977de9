#include "moe/layer/few_slots.h"

#include <algorithm>
#include <cmath>

namespace merganser::moe_layer {
namespace {

bool is_taken(const SlotProduct& p) {
  constexpr std::size_t kMaxSharedBytes = 108 << 10;  // for two blocks on a multiprocessor
  constexpr int kMaxRows = 1 << 18;                   // for the grid's second axis
  const int vector = p.storage == Storage::block_float8 ? 16 : 8;
  return p.weight.rows > 0 && p.weight.rows <= kMaxRows && p.weight.columns > 0 &&
         p.weight.columns % vector == 0 && p.weight.codes.rows_aligned(16) &&
         p.in.rows_aligned(16) && p.in.dtype != DType::float32 &&
         p.shared_bytes() <= kMaxSharedBytes;
}

}  // namespace

bool FewSlots::pays() const {
  const SlotProduct& first = products[0];
  const std::int64_t slots = std::int64_t{tokens} * first.k;
  if (slots == 0 || first.experts == 0 || first.k > kWarpSize ||
      !std::ranges::all_of(products, is_taken))
    return false;
  // Each slot reads its expert for itself, and a tenth slower than a grouped product does. That
  // must cost less than the four launches that it saves, which take as long as these bytes.
  constexpr double kSavedBytes = 70e6;
  const double share = static_cast<double>(slots) / first.experts;
  const double extra_reads = first.experts * (1.1 * share + std::expm1(-share));
  const double expert_bytes = products[0].bytes() + products[1].bytes();
  return (tokens == 1 || share <= 1.25) && extra_reads * expert_bytes <= kSavedBytes;
}

}  // namespace merganser::moe_layer
