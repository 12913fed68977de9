#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>

#include "core/variant.h"
#include "delta/checks.h"
#include "delta/decode/problem.h"
#include "merganser/decode.h"

// What the decode operators check alike: the pool, its indices and the output.
namespace merganser::delta {

// The number of slots in `state`.
std::int64_t check_pool_rank(const Check& check, const DecodeCommon& args);

DecodeProblem check_decode(const Check& check, const DecodeCommon& args, const Tokens& tokens,
                           const std::optional<Tensor>& write_indices = {},
                           const std::optional<Tensor>& num_accepted = {});

void check_slot_contents(const Check& check, std::string_view name,
                         const std::optional<Tensor>& indices, const DecodeCommon& args,
                         const Context& context);

// The kernels multiply 32-bit indices by 32-bit strides, into 64-bit offsets.
template <int kRank>
Refusal stride_refusal(std::string_view name, const View<kRank>& view) {
  for (const std::int64_t stride : view.stride) {
    if (!std::in_range<int>(stride * size_of(view.dtype)))
      return concat("needs strides of ", name, " below 2 GiB, got [", join(view.stride), "]");
  }
  return {};
}

inline Refusal first_of(std::initializer_list<Refusal> refusals) {
  const auto* found = std::ranges::find_if(refusals, &Refusal::has_value);
  return found == refusals.end() ? Refusal() : *found;
}

// For all but q, k and v.
Refusal gpu_refusal(const DecodeProblem& problem, int max_head_size);

}  // namespace merganser::delta
