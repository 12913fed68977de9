#include <algorithm>
#include <type_traits>

#include "attention/paged/sm80/kernel.cuh"

namespace merganser::attention::paged::sm80 {
namespace {

template <typename T, bool kFloat8>
void launch_for_size(const Problem& problem, const Context& context) {
  const int size = std::max(problem.key_size, problem.value_size);
  if (size <= 64) return launch<Config<T, kFloat8, 64>>(problem, context);
  if (size <= 128) return launch<Config<T, kFloat8, 128>>(problem, context);
  launch<Config<T, kFloat8, kMaxHeadSize>>(problem, context);
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    if (problem.k_cache.dtype == DType::float8_e4m3fn) {
      launch_for_size<T, true>(problem, context);
    } else {
      launch_for_size<T, false>(problem, context);
    }
  });
}

}  // namespace merganser::attention::paged::sm80
