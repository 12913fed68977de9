#include <type_traits>

#include "attention/mla/problem.h"
#include "attention/paged/sm80/kernel.cuh"

namespace merganser::attention::mla::sm80 {

void run(const Problem& problem, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    paged::sm80::launch<paged::sm80::Config<T, false, kLatentKeySize>>(problem, context);
  });
}

}  // namespace merganser::attention::mla::sm80
