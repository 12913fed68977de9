#include "attention/latent/hopper.h"

#include "core/text.h"

namespace merganser::attention::latent {

Refusal hopper_refusal(const paged::Problem& problem) {
  if (problem.page_size % kBoxKeys != 0)
    return concat("needs a page size that is a multiple of ", kBoxKeys, ", got ",
                  problem.page_size);
  if (problem.pages > 0 && !tma_can_address(problem.k_cache)) {
    return concat("needs strides of cache that are not negative and under 2^40 bytes, got [",
                  problem.k_cache.stride[0], ", ", problem.k_cache.stride[1], ", 1]");
  }
  return {};
}

}  // namespace merganser::attention::latent
