#pragma once

#include "attention/paged/problem.h"
#include "core/variant.h"

// The Hopper variant of mla_attention. See docs/mla-kernel.md.
namespace merganser::attention::latent {

inline constexpr int kBoxKeys = 8;  // of one TMA load, which must lie within a page

// What it needs beyond the portable variant.
Refusal hopper_refusal(const paged::Problem& problem);

void attend_sm90(const paged::Problem& problem, const Context& context);

}  // namespace merganser::attention::latent
