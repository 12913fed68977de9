#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "core/host_device.h"
#include "core/view.h"

namespace merganser::attention::paged {

// Bounds keys, pages and tokens times heads, so that sums of two such counts fit an int.
inline constexpr int kMaxCount = (1 << 30) - 1;
inline constexpr int kNoPage = -1;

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

// The requests of a call: which tokens each has, and which pages.
struct Batch {
  View<2> page_table;
  View<1> kv_lens;
  View<1> cu_seqlens_q;  // optional

  int requests;
  int tokens;  // the second axis of q
  int pages;
  int page_size;
  int max_keys;  // what a row of the page table holds
  Divisor by_page_size;
  bool packed;  // whether there is a cu_seqlens_q

  // Packed tokens after the last boundary and before the first make two more requests, with no
  // keys, so that their outputs are written like any other.
  [[nodiscard]] MERGANSER_HOST_DEVICE int entries() const { return requests + (packed ? 2 : 0); }

  // Whatever the index tensors hold, the result lies within q and the page table.
  [[nodiscard]] MERGANSER_HOST_DEVICE Request request(int entry) const {
    const int keys = entry < requests ? clamped(kv_lens, entry, max_keys) : 0;
    if (!packed) return {entry, entry, 0, tokens, keys};
    const int begin = entry <= requests ? boundary(entry) : 0;
    const int end = entry == requests ? tokens : boundary(entry < requests ? entry + 1 : 0);
    return {entry, 0, begin, std::max(end - begin, 0), keys};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int boundary(int index) const {
    return clamped(cu_seqlens_q, index, tokens);
  }

  // An entry of the page table, or kNoPage if it is outside the pool. Such a page reads as zeros.
  [[nodiscard]] MERGANSER_HOST_DEVICE int checked_page(std::int64_t page) const {
    return page >= 0 && page < pages ? static_cast<int>(page) : kNoPage;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int page_of(int request, int key) const {
    return checked_page(load_index(page_table, request, by_page_size.quotient(key)));
  }

 private:
  MERGANSER_HOST_DEVICE static int clamped(const View<1>& counts, int index, int limit) {
    const std::int64_t count = load_index(counts, index);
    if (count < 0) return 0;
    return count < limit ? static_cast<int>(count) : limit;
  }
};

}  // namespace merganser::attention::paged
