#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/paged/batch.h"
#include "gemm/fp8/quantizer.h"
#include "merganser/context.h"

namespace merganser::attention::paged {

// New keys or values, and their cache.
struct Transfer {
  View<4> tokens;  // [B, Tq, heads, size]
  View<4> cache;   // [pages, page_size, heads, size]
  int size = 0;    // 0 for the values of latent attention
  float scale = 1;
};

struct Slot {
  int page;  // kNoPage for a token that is dropped
  int offset;
};

struct AppendProblem : Batch {
  Transfer keys, values;
  int heads;

  [[nodiscard]] bool empty() const { return requests == 0 || tokens == 0 || heads == 0; }
  [[nodiscard]] int all_tokens() const { return packed ? tokens : requests * tokens; }

  [[nodiscard]] MERGANSER_HOST_DEVICE Slot slot(int batch, int token) const {
    const Request owner = request(packed ? last_to_start_by(token) : batch);
    const int query = token - owner.first_token;
    // Not the clamped length, with which an overlong request would overwrite its earlier keys.
    const std::int64_t length = load_index(kv_lens, owner.index);
    const int later = owner.queries - query;
    if (query < 0 || later <= 0 || length < later || length - later >= max_keys)
      return {kNoPage, 0};
    const auto key = static_cast<int>(length - later);
    return {page_of(owner.index, key), static_cast<int>(by_page_size.remainder(key))};
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE int last_to_start_by(int token) const {
    int low = 0;
    for (int high = requests - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (boundary(middle) <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

MERGANSER_HOST_DEVICE inline std::uint8_t saturated_e4m3(float x) {
  constexpr float kLargest = 448;
  constexpr std::uint8_t kNan = 0x7f;
  constexpr std::uint8_t kSign = 0x80;
  if (std::isnan(x)) return kNan;
  return (std::signbit(x) ? kSign : 0) | fp8::round_to_e4m3(fminf(fabsf(x), kLargest));
}

void append_cpu(const AppendProblem& problem, const Context& context);
void append_sm80(const AppendProblem& problem, const Context& context);

}  // namespace merganser::attention::paged
