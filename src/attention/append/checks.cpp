#include "attention/append/checks.h"

#include <algorithm>
#include <map>
#include <vector>

#include "attention/common/checks.h"
#include "core/contents.h"

namespace merganser::attention::append {

void check_keys_and_values(const Check& check, const Tensor& k, const Tensor& v,
                           const Tensor& k_cache, const Tensor& v_cache) {
  check.rank("k", k, 4, "B, Tq, HK, D");
  check.dtype("k", k, kFloatTypes);
  const auto& shape = k.shape;
  check_caches(check, k_cache, v_cache, k.dtype, shape[3]);
  const std::int64_t heads = k_cache.shape[2];
  check.shape("k", k, {shape[0], shape[1], heads, shape[3]}, "B, Tq, HK, D");
  check.shape("v", v, {shape[0], shape[1], heads, v_cache.shape[3]}, "B, Tq, HK, DV");
  check.dtype("v", v, k.dtype);
}

SlotMapping check_slot_mapping(const Check& check, const Tensor& slots, const Operand& tokens,
                               const Operand& cache) {
  const auto& shape = tokens.tensor->shape;
  check.operand("slot_mapping", slots, {shape[0], shape[1]}, "B, Tq", kIndexTypes);
  const auto at_least_one = [](std::int64_t size) { return std::max(1.0, 1.0 * size); };
  check.that(at_least_one(shape[0]) * at_least_one(shape[1]) * at_least_one(shape[2]) <= kMaxCount,
             tokens.name, "expected at most ", kMaxCount, " tokens times heads, got ", shape[0],
             " x ", shape[1], " x ", shape[2]);
  const std::int64_t pages = cache.tensor->shape[0];
  const std::int64_t page_size = cache.tensor->shape[1];
  check.that(page_size > 0, cache.name, "expected a page size of at least 1, got 0");
  check.that(at_least_one(pages) * at_least_one(page_size) <= kMaxCount, cache.name,
             "expected at most ", kMaxCount, " slots, got ", pages, " x ", page_size);
  return {.slots = View<2>(slots),
          .tokens = static_cast<int>(shape[0] * shape[1]),
          .limit = static_cast<int>(pages * page_size),
          .by_tokens = Divisor(shape[1]),
          .by_page_size = Divisor(page_size)};
}

void check_mapped_slots(const Check& check, const Tensor& slots, const Tensor& cache,
                        const Context& context) {
  const std::int64_t limit = cache.shape[0] * cache.shape[1];
  const std::vector<std::int64_t> entries = entries_to_check(slots, context);
  std::map<std::int64_t, std::size_t> writers;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i] < 0) continue;
    check.that(entries[i] < limit, "slot_mapping", "expected entry ", i, " below the cache's ",
               limit, " slots, got ", entries[i]);
    const auto [writer, first] = writers.try_emplace(entries[i], i);
    check.that(first, "slot_mapping", "expected a slot of its own for each new token, got slot ",
               entries[i], " for tokens ", writer->second, " and ", i);
  }
}

Refusal vector_refusal(std::string_view name, const View<4>& view, int size) {
  if (size % kVectorWidth != 0)
    return concat("needs head sizes that are multiples of ", kVectorWidth, ", got ", size);
  return row_refusal(name, view, size, view.dtype == DType::float8_e4m3fn ? 8 : 16);
}

}  // namespace merganser::attention::append
