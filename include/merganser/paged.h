#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Attention for serving, on caches of pages.
//
// Key j of request b is at [page_table[b, j / page_size], j % page_size] of a cache. kv_lens[b]
// counts the request's keys, those of its new tokens included, which are the last. Each of the B
// requests has Tq new tokens. With cu_seqlens_q they are packed instead: the tokens' shape starts
// with [1, total], and request b has those from cu_seqlens_q[b] to cu_seqlens_q[b + 1].
//
// Slots and table entries that no query sees are never read, and may hold anything. A negative page
// holds no keys. A query gives NaN if it sees a page past the cache, if its length is outside
// [0, max_pages * page_size], or if any boundary is out of order or outside [0, total].
namespace merganser {

/// H query heads; query head i reads key head i / (H / HK). Without a v_cache, k_cache is
/// [pages, page_size, HK, 2, D], and holds each value after its key.
struct PagedAttentionArgs {
  Tensor q;                              ///< [B, Tq, H, D]
  Tensor k_cache;                        ///< [pages, page_size, HK, D], q's dtype or float8_e4m3fn
  std::optional<Tensor> v_cache{};       ///< [pages, page_size, HK, DV], the dtype of k_cache
  Tensor page_table;                     ///< [B, max_pages]
  Tensor kv_lens;                        ///< [B]
  std::optional<Tensor> cu_seqlens_q{};  ///< [B + 1]
  std::optional<Tensor> sinks{};         ///< [H]: one more logit in each row, whose value is zero
  Tensor out;                            ///< [B, Tq, H, DV], the dtype of q
  std::optional<Tensor> lse{};           ///< [B, Tq, H], float32: the log of each softmax's sum

  std::optional<double> scale{};         ///< D^-0.5 if absent
  std::optional<std::int64_t> window{};  ///< a query sees so many keys before its own
  std::optional<double> softcap{};       ///< logits become softcap * tanh(logit / softcap)
  double k_scale = 1;                    ///< a key is k_scale times what the cache holds
  double v_scale = 1;
  bool batch_invariant = false;  ///< a request's bits do not depend on the other requests
  std::optional<std::string_view> implementation{};  ///< a variant's name; the fastest if absent
  std::optional<std::int64_t>
      window_right{};  ///< keys that a query sees after its own; 0 if absent

  /// One float32 each, in place of the number. If it is not positive and finite, results are NaN.
  std::optional<Tensor> device_k_scale{};
  std::optional<Tensor> device_v_scale{};
};

/// Causal attention, unless window_right says otherwise. A query that sees no key gives zeros.
MERGANSER_API void paged_attention(const PagedAttentionArgs& args, const Context& context);
MERGANSER_API std::size_t paged_attention_workspace_size(const PagedAttentionArgs& args);

/// On a GPU, D is 576 or 512, and value_dim 512. The cache is any that append_to_latent_cache
/// writes. Rows that hold their own scales are rounded to q's dtype as they are read.
struct MlaAttentionArgs {
  Tensor q;                              ///< [B, Tq, H, D]
  Tensor cache;                          ///< [pages, page_size, D], or rows of 656 bytes
  Tensor page_table;                     ///< [B, max_pages]
  Tensor kv_lens;                        ///< [B]
  std::optional<Tensor> cu_seqlens_q{};  ///< [B + 1]
  Tensor out;                            ///< [B, Tq, H, value_dim], the dtype of q
  std::optional<Tensor> lse{};           ///< [B, Tq, H], float32

  std::optional<double> scale{};  ///< required, for it does not follow from D
  std::int64_t value_dim = 512;
  bool batch_invariant = false;
  std::optional<std::string_view> implementation{};

  double kv_scale = 1;                      ///< a latent is kv_scale times what the cache holds
  std::optional<Tensor> device_kv_scale{};  ///< one float32, in place of the number
  std::optional<std::int64_t> window{};     ///< a query sees so many keys before its own
  std::optional<Tensor> sinks{};  ///< [H]: one more logit in each row, whose value is zero
};

/// Multi-head latent attention: all heads share the keys, whose first channels are the values.
MERGANSER_API void mla_attention(const MlaAttentionArgs& args, const Context& context);
MERGANSER_API std::size_t mla_attention_workspace_size(const MlaAttentionArgs& args);

struct AppendToCacheArgs {
  Tensor k;        ///< [B, Tq, HK, D]
  Tensor v;        ///< [B, Tq, HK, DV], the dtype of k
  Tensor k_cache;  ///< [pages, page_size, HK, D], k's dtype or float8_e4m3fn; updated
  Tensor v_cache;  ///< [pages, page_size, HK, DV], the dtype of k_cache; updated
  Tensor page_table;
  Tensor kv_lens;
  std::optional<Tensor> cu_seqlens_q{};

  double k_scale = 1;  ///< the cache gets k / k_scale, which in float8 saturates at 448
  double v_scale = 1;
  std::optional<std::string_view> implementation{};

  /// [B, Tq]: each token's page * page_size + offset. The three tables are then left unset.
  std::optional<Tensor> slot_mapping{};
  /// One float32 each, in place of the number. If it is not positive and finite, NaN is written.
  std::optional<Tensor> device_k_scale{};
  std::optional<Tensor> device_v_scale{};
};

/// Writes the new tokens where paged_attention, with the same tables, expects them. A token whose
/// place is outside the page table, or whose page or slot is outside the cache, is dropped. Of
/// several tokens with one slot, the last is written. With bad boundaries, what is written is NaN.
/// The two caches may be the halves of one last axis.
MERGANSER_API void append_to_cache(const AppendToCacheArgs& args, const Context& context);

struct AppendToLatentCacheArgs {
  Tensor latent;  ///< [B, Tq, D]
  Tensor cache;   ///< [pages, page_size, D], latent's dtype or float8_e4m3fn; updated
  Tensor page_table;
  Tensor kv_lens;
  std::optional<Tensor> cu_seqlens_q{};
  std::optional<std::string_view> implementation{};

  std::optional<Tensor> slot_mapping{};
  std::optional<Tensor> device_scale{};
  double scale = 1;
};

/// The same for one cache whose slots are plain rows, as that of mla_attention. With D = 576 it may
/// also be uint8 rows of 656 bytes: 512 float8_e4m3fn, a float32 scale for each 128, 64 bfloat16.
MERGANSER_API void append_to_latent_cache(const AppendToLatentCacheArgs& args,
                                          const Context& context);

struct MergeAttentionArgs {
  Tensor out_a;  ///< [B, T, H, D]
  Tensor lse_a;  ///< [B, T, H], float32
  Tensor out_b;  ///< as out_a
  Tensor lse_b;
  Tensor out;
  Tensor lse;
  std::optional<std::string_view> implementation{};
};

/// Attention over two sets of keys, from its results over each. A row whose lse is minus infinity
/// is left out, whatever its values are.
MERGANSER_API void merge_attention(const MergeAttentionArgs& args, const Context& context);

}  // namespace merganser
