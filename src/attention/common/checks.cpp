#include "attention/common/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/contents.h"

namespace merganser::attention {
namespace {

int checked_count(const Check& check, std::string_view name, std::string_view what,
                  std::int64_t count, std::int64_t factor = 1) {
  check.that(factor == 0 || count <= kMaxCount / factor, name, "expected at most ", kMaxCount, " ",
             what, ", got ", count, factor == 1 ? "" : concat(" x ", factor));
  return static_cast<int>(count * factor);
}

// The keys that a call uses in a page of the cache.
struct UsedEntry {
  std::size_t request;
  std::int64_t page;
  std::int64_t first_key, end_key;
};

void check_entries(const Check& check, const Batch& batch, const Tables& tables, int earlier,
                   const Context& context, const auto& visit) {
  std::vector<std::int64_t> boundaries;
  if (tables.cu_seqlens_q) {
    check.boundaries("cu_seqlens_q", *tables.cu_seqlens_q, batch.tokens, context);
    boundaries = entries_to_check(*tables.cu_seqlens_q, context);
  }
  const std::vector<std::int64_t> lengths = entries_to_check(tables.kv_lens, context);
  const std::vector<std::int64_t> pages = entries_to_check(tables.page_table, context);
  for (std::size_t b = 0; b < lengths.size(); ++b) {
    check.that(lengths[b] >= 0 && lengths[b] <= batch.max_keys, "kv_lens", "expected entry ", b,
               " in [0, ", batch.max_keys, "], got ", lengths[b]);
    const std::int64_t queries = batch.packed ? boundaries[b + 1] - boundaries[b] : batch.tokens;
    if (queries == 0) continue;
    const std::int64_t first_key = std::max<std::int64_t>(lengths[b] - queries - earlier, 0);
    for (auto i = first_key / batch.page_size; i * batch.page_size < lengths[b]; ++i) {
      const std::int64_t page = pages[b * tables.page_table.shape[1] + i];
      check.that(page < batch.pages, "page_table", "expected entry [", b, ", ", i, "] in [0, ",
                 batch.pages, "), or negative for no page, got ", page);
      if (page < 0) continue;
      visit(UsedEntry{b, page, std::max(first_key, i * batch.page_size),
                      std::min(lengths[b], (i + 1) * batch.page_size)});
    }
  }
}

}  // namespace

Batch check_batch(const Check& check, const Operand& tokens, const Operand& cache,
                  const Tables& tables) {
  const auto& shape = tokens.tensor->shape;
  check.rank("page_table", tables.page_table, 2, "B, max_pages");
  check.dtype("page_table", tables.page_table, kIndexTypes);
  const std::int64_t requests = tables.cu_seqlens_q ? tables.page_table.shape[0] : shape[0];
  const std::int64_t max_pages = tables.page_table.shape[1];
  check.shape("page_table", tables.page_table, {requests, max_pages}, "B, max_pages");
  check.operand("kv_lens", tables.kv_lens, {requests}, "B", kIndexTypes);
  if (tables.cu_seqlens_q) {
    check.that(shape[0] == 1, tokens.name, "expected a first axis of 1 beside cu_seqlens_q, got ",
               shape[0]);
    check.operand("cu_seqlens_q", tables.cu_seqlens_q, {requests + 1}, "B + 1", kIndexTypes);
  }
  const int page_size = checked_count(check, cache.name, "keys in a page", cache.tensor->shape[1]);
  check.that(page_size > 0, cache.name, "expected a page size of at least 1, got 0");
  const int all_tokens = checked_count(check, tokens.name, "tokens", shape[0], shape[1]);
  checked_count(check, tokens.name, "tokens times heads", all_tokens, shape[2]);
  return {
      .page_table = View<2>(tables.page_table),
      .kv_lens = View<1>(tables.kv_lens),
      .cu_seqlens_q = View<1>(tables.cu_seqlens_q),
      .requests = checked_count(check, "page_table", "requests", requests),
      .tokens = checked_count(check, tokens.name, "tokens", shape[1]),
      .pages = checked_count(check, cache.name, "pages", cache.tensor->shape[0]),
      .page_size = page_size,
      .max_keys = checked_count(check, "page_table", "keys for a request", max_pages, page_size),
      .by_page_size = Divisor(page_size),
      .packed = tables.cu_seqlens_q.has_value(),
  };
}

void check_caches(const Check& check, const Tensor& k_cache, const Tensor& v_cache, DType dtype,
                  std::int64_t key_size) {
  check.rank("k_cache", k_cache, 4, "pages, page_size, HK, D");
  const auto& shape = k_cache.shape;
  check.shape("k_cache", k_cache, {shape[0], shape[1], shape[2], key_size},
              "pages, page_size, HK, D");
  check.dtype("k_cache", k_cache, std::array{dtype, DType::float8_e4m3fn});
  check.rank("v_cache", v_cache, 4, "pages, page_size, HK, DV");
  check.shape("v_cache", v_cache, {shape[0], shape[1], shape[2], v_cache.shape[3]},
              "pages, page_size, HK, DV");
  check.dtype("v_cache", v_cache, k_cache.dtype);
  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, {"v_cache", &v_cache}}) {
    check.that(cache->shape[3] > 0, name, "expected a head size of at least 1, got 0");
    checked_count(check, name, "channels in all heads", shape[2], cache->shape[3]);
  }
}

void check_latent_cache(const Check& check, const Tensor& cache, const Operand& tokens,
                        std::string_view scale_name, bool has_scale) {
  const DType dtype = tokens.tensor->dtype;
  const std::int64_t size = tokens.tensor->shape[tokens.tensor->rank - 1];
  check.rank("cache", cache, 3, "pages, page_size, D");
  if (cache.dtype == DType::uint8 && cache.shape[2] == ScaledRow::kBytes) {
    check.that(size == ScaledRow::kChannels, tokens.name, "expected ", ScaledRow::kChannels,
               " channels beside a cache of ", ScaledRow::kBytes, " bytes a row, got ", size);
    check.that(!has_scale, scale_name, "expected 1 for a cache whose rows hold their own scales");
    return;
  }
  check.that(cache.dtype == dtype || cache.dtype == DType::float8_e4m3fn, "cache",
             "expected dtype ", dtype, " or float8_e4m3fn, or rows of ", ScaledRow::kBytes,
             " uint8, got ", cache.dtype);
  check.shape("cache", cache, {cache.shape[0], cache.shape[1], size}, "pages, page_size, D");
  checked_count(check, "cache", "channels", size);
}

void check_tables(const Check& check, const Batch& batch, const Tables& tables, int earlier,
                  const Context& context) {
  check_entries(check, batch, tables, earlier, context, [](const UsedEntry&) {});
}

void check_appended_slots(const Check& check, const Batch& batch, const Tables& tables,
                          const Context& context) {
  std::map<std::pair<std::int64_t, std::int64_t>, std::pair<std::size_t, std::int64_t>> writers;
  check_entries(check, batch, tables, 0, context, [&](const UsedEntry& entry) {
    for (auto key = entry.first_key; key < entry.end_key; ++key) {
      const std::int64_t slot = key % batch.page_size;
      const auto [writer, first] = writers.try_emplace({entry.page, slot}, entry.request, key);
      check.that(first, "page_table", "expected a slot of its own for each new token, got slot ",
                 slot, " of page ", entry.page, " for key ", writer->second.second, " of request ",
                 writer->second.first, " and key ", key, " of request ", entry.request);
    }
  });
}

float check_finite(const Check& check, std::string_view name, double value) {
  const auto rounded = static_cast<float>(value);
  check.that(std::isfinite(rounded), name, "expected a finite float32, got ", value);
  return rounded;
}

Scale check_scale(const Check& check, std::string_view name, double fixed,
                  const std::optional<Tensor>& on_device) {
  if (!on_device) {
    const auto rounded = static_cast<float>(fixed);
    check.that(std::isnormal(rounded) && rounded > 0, name, "expected a positive float32, got ",
               fixed);
    return {.fixed = rounded};
  }
  const std::string operand = concat("device_", name);
  check.that(fixed == 1, name, "expected 1 beside ", operand, ", got ", fixed);
  check.that(on_device->numel() == 1, operand, "expected one element, got ", on_device->numel());
  check.dtype(operand, *on_device, DType::float32);
  return {.on_device = static_cast<const float*>(on_device->data)};
}

Tensor with_one_head(Tensor tensor) {
  tensor.rank = 4;
  tensor.shape[3] = std::exchange(tensor.shape[2], 1);
  tensor.strides[3] = tensor.strides[2];
  return tensor;
}

Refusal row_refusal(std::string_view name, const View<4>& view, int size, int bytes) {
  const int multiple = bytes / size_of(view.dtype);
  if (size % multiple != 0)
    return concat("needs a head size of ", name, " that is a multiple of ", multiple, ", got ",
                  size);
  if (view && !view.rows_aligned(bytes))
    return concat("needs contiguous rows of ", name, " that are aligned to ", bytes, " bytes");
  return {};
}

}  // namespace merganser::attention
