#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "core/host_device.h"
#include "core/view.h"

namespace merganser::attention {

// Bounds keys, pages and tokens times heads, so that sums of two such counts fit an int.
inline constexpr int kMaxCount = (1 << 30) - 1;
inline constexpr int kNoPage = -1;   // any negative page id: it holds no keys
inline constexpr int kBadPage = -2;  // any id past the cache: a query that sees its keys gives NaN

// A request's queries are the last of its keys. If it has fewer keys, its first queries see none.
struct Request {
  int index;  // its row of the page table, if it has keys
  int batch;
  int first_token;  // its first query is q[batch, first_token]
  int queries;
  int keys;
  bool valid;            // if not, its results are NaN
  bool in_order = true;  // Batch::in_order

  // A query's own key. It may be negative.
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
    const Request dense = dense_request(entry);
    if (!packed) return dense;
    const std::int64_t begin = begin_of(entry);
    const std::int64_t end = end_of(entry);
    const int first = clamped(begin);
    return {entry,      0,           first,       std::max(clamped(end) - first, 0),
            dense.keys, dense.valid, begin <= end};
  }

  // The same, for a call that is known not to be packed.
  [[nodiscard]] MERGANSER_HOST_DEVICE Request dense_request(int entry) const {
    const std::int64_t length = entry < requests ? load_index(kv_lens, entry) : 0;
    const bool valid = length >= 0 && length <= max_keys;
    return {entry, entry, 0, tokens, valid ? static_cast<int>(length) : 0, valid};
  }

  // Unless this holds for every entry, tokens may have several owners, and no request is valid.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool in_order(int entry) const {
    return !packed || begin_of(entry) <= end_of(entry);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int checked_page(std::int64_t page) const {
    if (page < 0) return kNoPage;
    return page < pages ? static_cast<int>(page) : kBadPage;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int page_of(int request, int key) const {
    return checked_page(load_index(page_table, request, by_page_size.quotient(key)));
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t begin_of(int entry) const {
    return entry <= requests ? load_index(cu_seqlens_q, entry) : 0;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t end_of(int entry) const {
    return entry == requests ? tokens : load_index(cu_seqlens_q, entry < requests ? entry + 1 : 0);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int clamped(std::int64_t boundary) const {
    if (boundary < 0) return 0;
    return boundary < tokens ? static_cast<int>(boundary) : tokens;
  }
};

}  // namespace merganser::attention
