#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/band.h"
#include "core/divisor.h"
#include "core/host_device.h"
#include "core/view.h"
#include "merganser/context.h"

namespace merganser::attention::paged {

// Bounds keys, pages and tokens times heads, so that sums of two such counts fit an int.
inline constexpr int kMaxCount = (1 << 30) - 1;
inline constexpr int kNoPage = -1;

// The sizes of latent attention on a GPU.
inline constexpr int kLatentKeySize = 576;
inline constexpr int kLatentValueSize = 512;

// A request's queries are the last of its keys. If it has fewer keys, its first queries see none.
struct Request {
  int index;  // its row of the page table, if it has keys
  int batch;
  int first_token;  // its first query is q[batch, first_token]
  int queries;
  int keys;

  // The last key that a query sees. It may be negative.
  [[nodiscard]] MERGANSER_HOST_DEVICE int position(int query) const {
    return keys - queries + query;
  }
};

// A checked call of paged_attention or mla_attention, as every tier takes it. Latent attention has
// one key head, and its v_cache is the first value_size channels of its k_cache.
struct Problem {
  View<4> q;                 // [B, Tq, H, D], or [1, total, H, D] with cu_seqlens_q
  View<4> k_cache, v_cache;  // [pages, page_size, HK, D or DV]
  View<2> page_table;
  View<1> kv_lens;
  View<1> cu_seqlens_q;  // optional
  View<1> sinks;         // optional
  View<4> out;           // [B, Tq, H, DV], the dtype of q
  View<3> lse;           // [B, Tq, H], float32, optional

  int requests;
  int tokens;  // the second axis of q
  int heads;
  int key_heads;
  int group;  // query heads for each key head
  int key_size;
  int value_size;
  int pages;
  int page_size;
  int max_keys;  // what a row of the page table holds
  int window;    // a query sees so many keys before its own; kMaxCount if there is no window
  Divisor by_group;
  Divisor by_page_size;

  float scale;    // k_scale included
  float softcap;  // zero if there is none
  float v_scale;
  bool packed;  // whether there is a cu_seqlens_q
  bool batch_invariant;

  [[nodiscard]] bool empty() const { return tokens == 0 || heads == 0 || entries() == 0; }

  // Packed tokens after the last boundary and before the first make two more requests, with no
  // keys, so that their outputs are written like any other.
  [[nodiscard]] MERGANSER_HOST_DEVICE int entries() const { return requests + (packed ? 2 : 0); }

  // Whatever the index tensors hold, the result lies within q and the page table.
  [[nodiscard]] MERGANSER_HOST_DEVICE Request request(int entry) const {
    const int keys = entry < requests ? clamped(kv_lens, entry, max_keys) : 0;
    if (!packed) return {entry, entry, 0, tokens, keys};
    const int begin = entry <= requests ? clamped(cu_seqlens_q, entry, tokens) : 0;
    const int end = entry == requests
                        ? tokens
                        : clamped(cu_seqlens_q, entry < requests ? entry + 1 : 0, tokens);
    return {entry, 0, begin, std::max(end - begin, 0), keys};
  }

  // The keys that any query from `first` to `last`, inclusive, sees.
  [[nodiscard]] MERGANSER_HOST_DEVICE Range visible(const Request& request, int first,
                                                    int last) const {
    return {std::max(request.position(first) - window, 0), std::max(request.position(last) + 1, 0)};
  }

  // An entry of the page table, or kNoPage if it is outside the pool. Such a page reads as zeros.
  [[nodiscard]] MERGANSER_HOST_DEVICE int checked_page(std::int64_t page) const {
    return page >= 0 && page < pages ? static_cast<int>(page) : kNoPage;
  }

  // Tokens outside every request have no sink.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_sinks(const Request& request) const {
    return sinks && request.index < requests;
  }

 private:
  MERGANSER_HOST_DEVICE static int clamped(const View<1>& counts, int index, int limit) {
    return static_cast<int>(std::clamp<std::int64_t>(load_index(counts, index), 0, limit));
  }
};

// None of these is called with an empty problem.
void attend_cpu(const Problem& problem, const Context& context);
void attend_sm80(const Problem& problem, const Context& context);
void attend_latent_sm80(const Problem& problem, const Context& context);

}  // namespace merganser::attention::paged
