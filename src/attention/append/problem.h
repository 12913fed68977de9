#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/append/slot_mapping.h"
#include "attention/common/band.h"
#include "attention/common/batch.h"
#include "attention/common/cache_format.h"
#include "gemm/scaled/quantizer.h"
#include "merganser/context.h"

namespace merganser::attention::append {

// New keys or values, and their cache.
struct Transfer {
  View<4> tokens;  // [B, Tq, heads, size]
  View<4> cache;   // [pages, page_size, heads, size]
  int size = 0;    // 0 for the values of latent attention
  float scale = 1;

  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_scaled_rows() const {
    return cache.dtype == DType::uint8;
  }
};

// The new tokens of a request that share an entry of the page table. Tokens are numbered through
// all batches.
struct Run {
  int page = kNoPage;
  int first_token = 0;
  Range offsets{};

  [[nodiscard]] MERGANSER_HOST_DEVICE Slot slot(int token) const {
    return {page, offsets.begin + token - first_token};
  }

  // Of several tokens with one slot, the last is written. These are the ones that lose to `other`.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range overwritten_by(const Run& other) const {
    if (other.page != page || other.first_token <= first_token) return {};
    const Range both = offsets & other.offsets;
    return {first_token - offsets.begin + both.begin, first_token - offsets.begin + both.end};
  }
};

struct AppendProblem : Batch {
  Transfer keys, values;
  int heads;
  Divisor by_tokens = Divisor(tokens);

  [[nodiscard]] bool empty() const { return requests == 0 || tokens == 0 || heads == 0; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int all_tokens() const {
    return packed ? tokens : requests * tokens;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Run run_of(int token) const {
    const int owner =
        packed ? last_to_start_by(token) : static_cast<int>(by_tokens.quotient(token));
    return run_of(owner, tokens_of(owner), token);
  }

  // A short list that names every run, some twice. A run fills its page, and so has a token whose
  // number is a multiple of the page size, or it has the first or the last token of its request.
  [[nodiscard]] MERGANSER_HOST_DEVICE int listed_runs() const {
    return lists_each_token() ? all_tokens() : whole_pages() + 2 * requests;
  }

  // The runs that start after `token` are all listed from here on.
  [[nodiscard]] MERGANSER_HOST_DEVICE int first_listed_after(int token) const {
    return lists_each_token() ? token : static_cast<int>(by_page_size.quotient(token));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Run listed_run(int index) const {
    const bool each = lists_each_token();
    if (each || index < whole_pages()) return run_of(each ? index : index * page_size);
    const int end = index - whole_pages();
    const Range own = tokens_of(end / 2);
    return run_of(end / 2, own, end % 2 == 0 ? own.begin : own.end - 1);
  }

 private:
  // That the tokens would fill, rounded up.
  [[nodiscard]] MERGANSER_HOST_DEVICE int whole_pages() const {
    return static_cast<int>(by_page_size.quotient(all_tokens() + page_size - 1));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE bool lists_each_token() const {
    return all_tokens() - whole_pages() <= 2 * requests;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Range tokens_of(int index) const {
    const Request owner = request(index);
    const int begin = owner.batch * tokens + owner.first_token;
    return {begin, begin + owner.queries};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Run run_of(int owner, Range own, int token) const {
    // A request that has outgrown its table keeps the tokens that fit.
    const std::int64_t length = load_index(kv_lens, owner);
    const int later = own.end - token;
    if (!own.contains(token) || length < later || length - later >= max_keys) return {};
    const auto key = static_cast<int>(length - later);
    const auto offset = static_cast<int>(by_page_size.remainder(key));
    const int earlier = std::min(offset, token - own.begin);
    return {page_of(owner, key),
            token - earlier,
            {offset - earlier, std::min(offset + later, page_size)}};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int last_to_start_by(int token) const {
    int low = 0;
    for (int high = requests - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (load_index(cu_seqlens_q, middle) <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// With a slot mapping, its Batch has no tables.
struct GeneralProblem : AppendProblem {
  SlotMapping mapping;
  Scale scales[2];  // of the keys and the values

  GeneralProblem(const Batch& batch, int heads, const SlotMapping& mapping = SlotMapping())
      : AppendProblem{batch, Transfer(), Transfer(), heads}, mapping(mapping) {}

  // Whether the AppendProblem says it all.
  [[nodiscard]] bool is_plain() const {
    return !mapping.slots && scales[0].on_device == nullptr && scales[1].on_device == nullptr &&
           !keys.has_scaled_rows();
  }
};

MERGANSER_HOST_DEVICE inline std::uint8_t saturated_e4m3(float x) {
  constexpr float kLargest = 448;
  constexpr std::uint8_t kNan = 0x7f;
  constexpr std::uint8_t kSign = 0x80;
  if (std::isnan(x)) return kNan;
  return (std::signbit(x) ? kSign : 0) | fp8::round_to_e4m3(fminf(fabsf(x), kLargest));
}

void store_on_cpu(float x, const View<4>& cache, Slot slot, int head, int channel);
void run_on_cpu(const GeneralProblem& problem, const Context& context);

namespace sm80 {
void run(const GeneralProblem& problem, const Context& context);
}  // namespace sm80

}  // namespace merganser::attention::append
