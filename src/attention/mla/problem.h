#pragma once

#include "attention/paged/problem.h"

// Multi-head latent attention (MLA) is paged attention with one key head, whose values are a prefix
// of its keys. See docs/mla-kernel.md.
namespace merganser::attention::mla {

using paged::kLatentKeySize;
using paged::kLatentValueSize;
using paged::Problem;

namespace sm80 {
void run(const Problem& problem, const Context& context);
}  // namespace sm80

namespace sm90 {
void run(const Problem& problem, const Context& context);
}  // namespace sm90

}  // namespace merganser::attention::mla
