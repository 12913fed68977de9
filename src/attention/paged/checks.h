#pragma once

#include <string_view>

#include "attention/common/checks.h"
#include "attention/paged/problem.h"
#include "core/outputs.h"
#include "merganser/paged.h"

// What the definitions of paged_attention and mla_attention share.
namespace merganser::attention::paged {

void attended_outputs(const Tensor& q, const Size& value_size, Outputs& out);

void check_queries(const Check& check, const Tensor& q);

// Of arguments whose q and caches have been checked.
Problem check_problem(const Check& check, const PagedAttentionArgs& args, const Tensor& v_cache,
                      std::string_view cache_name);

// What every GPU tier needs. `keys` and `values` are the caches' names.
Refusal gpu_refusal(const Problem& problem, std::string_view keys, std::string_view values);

template <void (*kLaunch)(const Problem&, const Context&)>
void unless_empty(const Problem& problem, const Context& context) {
  if (!problem.empty()) kLaunch(problem, context);
}

inline constexpr Variant<Problem> kCpuVariant{
    .name = "cpu",
    .tier = Tier::cpu,
    .summary = "each query against its keys; any dtype, size and strides",
    .refusal = nullptr,
    .launch = unless_empty<run_on_cpu>};

}  // namespace merganser::attention::paged
