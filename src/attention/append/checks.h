#pragma once

#include <string_view>

#include "attention/append/problem.h"
#include "core/check.h"
#include "core/variant.h"

namespace merganser::attention::append {

// New keys and values against their caches.
void check_keys_and_values(const Check& check, const Tensor& k, const Tensor& v,
                           const Tensor& k_cache, const Tensor& v_cache);

// `tokens` is [B, Tq, heads, size] and `cache` is [pages, page_size, ...].
SlotMapping check_slot_mapping(const Check& check, const Tensor& slots, const Operand& tokens,
                               const Operand& cache);
// Under MERGANSER_CHECK=1: that each slot is in the cache or negative, and no two are the same.
void check_mapped_slots(const Check& check, const Tensor& slots, const Tensor& cache,
                        const Context& context);

// Whether kernels can move a cache's rows, or those of the new tokens, as vectors.
Refusal vector_refusal(std::string_view name, const View<4>& view, int size);

}  // namespace merganser::attention::append
