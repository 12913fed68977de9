#pragma once

#include "merganser/context.h"
#include "merganser/export.h"

namespace merganser::device {

// Every Hopper card, and every partition of one, runs clusters of this many blocks.
inline constexpr int kSureClusterBlocks = 2;

// The largest cluster that runs on the context's stream, even if each block takes a whole
// multiprocessor: a power of two up to 16. A green context, a MIG instance or a smaller card allows
// less than a whole H100. Only for the sm90 tier. The answer is cached for each CUDA context.
MERGANSER_API int max_cluster_blocks(const Context& context);

namespace detail {

int query_max_cluster_blocks(const Context& context);

}  // namespace detail
}  // namespace merganser::device
