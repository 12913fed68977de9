#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "delta/slot_faults.h"

// Under MERGANSER_CHECK=1, the errors that name what slot_faults.h turns into NaN.
namespace merganser::delta {

class SlotCheck {
 public:
  SlotCheck(const Check& check, const Context& context) : check_(check), context_(context) {}

  // A copy on the host. It is absent if the tensor is, or if contents are not being checked.
  std::optional<Tensor> fetch(const std::optional<Tensor>& tensor);
  // The same, for indices that must not lie past the pool.
  std::optional<Tensor> fetch_slots(std::string_view name, const std::optional<Tensor>& indices,
                                    std::int64_t slots, std::optional<std::int64_t> null_slot);

  [[nodiscard]] bool has_contents() const { return !copies_.empty(); }

  // These take views of fetched tensors. `row` is the operator's word for one.
  void counts(const Slots& slots) const;
  void conflicts(const SlotUses auto& uses, std::string_view name, std::string_view row) const {
    const std::vector<Conflict> found = find_conflicts(uses);
    if (!found.empty()) fail(found.front(), name, row);
  }

 private:
  [[noreturn]] void fail(const Conflict& conflict, std::string_view name,
                         std::string_view row) const;

  Check check_;
  const Context& context_;
  std::vector<std::vector<std::int64_t>> copies_;
};

}  // namespace merganser::delta
