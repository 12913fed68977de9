#pragma once

#include <cstdint>

#include "attention/common/batch.h"

namespace merganser::attention::append {

struct Slot {
  int page;  // negative for a token that is dropped
  int offset;
};

// A slot for each token, numbered through all pages. Tokens are numbered through all batches.
struct SlotMapping {
  View<2> slots;  // [B, Tq]
  int tokens = 0;
  int limit = 0;
  Divisor by_tokens = Divisor();
  Divisor by_page_size = Divisor();

  // Negative for one that is not in the cache.
  [[nodiscard]] MERGANSER_HOST_DEVICE int number_of(int token) const {
    const std::int64_t slot =
        load_index(slots, by_tokens.quotient(token), by_tokens.remainder(token));
    return slot >= 0 && slot < limit ? static_cast<int>(slot) : -1;
  }

  // Its low 32 bits, for one that is. Unlike number_of, this need not wait for the load.
  [[nodiscard]] MERGANSER_HOST_DEVICE int low_bits_of(int token) const {
    const std::int64_t offset = slots.offset(by_tokens.quotient(token), by_tokens.remainder(token));
    return static_cast<const int*>(slots.data)[offset * (slots.dtype == DType::int64 ? 2 : 1)];
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Slot slot(int number) const {
    if (number < 0) return {kNoPage, 0};
    return {static_cast<int>(by_page_size.quotient(number)),
            static_cast<int>(by_page_size.remainder(number))};
  }
};

}  // namespace merganser::attention::append
