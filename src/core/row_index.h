#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/contents.h"
#include "core/view.h"

// Indices that name the rows of a matrix. A negative one is padding, and one past the end is bad.
namespace merganser {

// The entry if it lies in [0, limit), and otherwise -1.
MERGANSER_HOST_DEVICE inline int index_below(int limit, const View<1>& indices, int position) {
  const std::int64_t index = load_index(indices, position);
  return static_cast<std::uint64_t>(index) < static_cast<unsigned>(limit) ? static_cast<int>(index)
                                                                          : -1;
}

// What a bad index gives. All ones are NaN in every floating dtype.
inline constexpr std::uint32_t kNanBits = 0xffffffff;

// It acts only under MERGANSER_CHECK=1.
inline void check_below(const Check& check, std::string_view name, const Tensor& indices,
                        std::int64_t limit, const Context& context) {
  const std::vector<std::int64_t> entries = entries_to_check(indices, context);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    check.that(entries[i] < limit, name, "expected entry ", i, " below ", limit, ", got ",
               entries[i]);
  }
}

}  // namespace merganser
