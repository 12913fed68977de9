#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "attention/common/batch.h"
#include "attention/common/cache_format.h"
#include "attention/common/score.h"
#include "core/check.h"
#include "core/variant.h"

// The checks that several operators share, most of them on paged caches.
namespace merganser::attention {

struct Tables {
  const Tensor& page_table;
  const Tensor& kv_lens;
  const std::optional<Tensor>& cu_seqlens_q;

  static Tables of(const auto& args) { return {args.page_table, args.kv_lens, args.cu_seqlens_q}; }
};

// `tokens` is [B, Tq, heads, size] and `cache` is [pages, page_size, ...].
Batch check_batch(const Check& check, const Operand& tokens, const Operand& cache,
                  const Tables& tables);

// Both caches, for keys of this dtype and size.
void check_caches(const Check& check, const Tensor& k_cache, const Tensor& v_cache, DType dtype,
                  std::int64_t key_size);
// For tokens whose last axis is a latent. ScaledRows take no further scale.
void check_latent_cache(const Check& check, const Tensor& cache, const Operand& tokens,
                        std::string_view scale_name, bool has_scale);

// Under MERGANSER_CHECK=1: boundaries, lengths, and the pages of each request's new tokens and of
// the `earlier` keys before them.
void check_tables(const Check& check, const Batch& batch, const Tables& tables, int earlier,
                  const Context& context);

// The same for the new tokens alone, and that no two have one slot.
void check_appended_slots(const Check& check, const Batch& batch, const Tables& tables,
                          const Context& context);

// As a float, which must be finite.
float check_finite(const Check& check, std::string_view name, double value);

// Of the arguments of dense or paged attention.
Score check_score(const Check& check, const auto& args) {
  Score score;
  if (const std::optional<double>& softcap = args.softcap) {
    // A GPU multiplies by its reciprocal, which must be a normal float too.
    check.that(*softcap >= 1e-30 && *softcap <= 1e30, "softcap",
               "expected a positive number from 1e-30 to 1e30, got ", *softcap);
    score.softcap = static_cast<float>(*softcap);
  }
  return score;
}

// The option `name`, and the operand that may stand in its place.
Scale check_scale(const Check& check, std::string_view name, double fixed,
                  const std::optional<Tensor>& on_device);

// [a, b, c] as [a, b, 1, c].
Tensor with_one_head(Tensor tensor);

// Kernels move rows of `size` elements in vectors of so many bytes.
Refusal row_refusal(std::string_view name, const View<4>& view, int size, int bytes);

}  // namespace merganser::attention
