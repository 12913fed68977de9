#include "moe/layer/few_slots.h"

#include <algorithm>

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
  // Slots that share an expert meet in L2, which is not twice as fast as memory. With 4 bits, the
  // time is that of decoding, which each slot does for itself.
  const std::int64_t most = first.bits() == 4 ? first.experts / 2 : first.experts * 5 / 4;
  return slots > 0 && first.experts > 0 && first.k <= kWarpSize && (tokens == 1 || slots <= most) &&
         std::ranges::all_of(products, is_taken);
}

}  // namespace merganser::moe_layer
