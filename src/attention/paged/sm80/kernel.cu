#include "attention/paged/sm80/kernel.cuh"

namespace merganser::attention::paged::sm80 {

void run(const Problem& problem, const Context& context) {
  dispatch_config<false>(problem, [&]<typename C>(C) { launch<C>(problem, context); });
}

}  // namespace merganser::attention::paged::sm80
