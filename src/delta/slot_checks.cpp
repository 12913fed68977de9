#include "delta/slot_checks.h"

#include <utility>

#include "core/contents.h"

namespace merganser::delta {

std::optional<Tensor> SlotCheck::fetch(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  std::vector<std::int64_t> entries = entries_to_check(*tensor, context_);
  if (entries.empty()) return {};
  Tensor copy = *tensor;
  copy.data = copies_.emplace_back(std::move(entries)).data();
  copy.dtype = DType::int64;
  std::int64_t stride = 1;
  for (int axis = copy.rank - 1; axis >= 0; stride *= copy.shape[axis--])
    copy.strides[axis] = stride;
  return copy;
}

std::optional<Tensor> SlotCheck::fetch_slots(std::string_view name,
                                             const std::optional<Tensor>& indices,
                                             std::int64_t slots,
                                             std::optional<std::int64_t> null_slot) {
  if (indices) check_.slots(name, *indices, slots, null_slot, context_);
  return fetch(indices);
}

void SlotCheck::counts(const Slots& slots) const {
  for (int row = 0; row < slots.rows; ++row) {
    if (!has_bad_count(slots, row)) continue;
    check_.fail("num_accepted", "expected entry ", row, " in [1, ", slots.most_accepted, "], got ",
                load_index(slots.accepted, row));
  }
}

void SlotCheck::fail(const Conflict& conflict, std::string_view name, std::string_view row) const {
  if (conflict.reads) {
    check_.fail("state_indices", "expected no ", row,
                " to read a slot that another writes, got slot ", conflict.slot, ", which ", row,
                " ", conflict.row, " reads and ", row, " ", conflict.writer, " writes");
  }
  check_.fail(name, "expected distinct slots to write, got slot ", conflict.slot, " for ", row, " ",
              conflict.row, " and again for ", row, " ", conflict.writer);
}

}  // namespace merganser::delta
