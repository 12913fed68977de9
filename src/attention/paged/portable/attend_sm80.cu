#include <algorithm>
#include <type_traits>

#include "attention/paged/portable/launch.cuh"

namespace merganser::attention::paged {
namespace {

template <typename T, bool kFloat8>
void launch_for_size(const Problem& problem, const Context& context) {
  using portable::Layout;
  const int size = std::max(problem.key_size, problem.value_size);
  if (size <= 64) return portable::launch<Layout<T, kFloat8, 64>>(problem, context);
  if (size <= 128) return portable::launch<Layout<T, kFloat8, 128>>(problem, context);
  portable::launch<Layout<T, kFloat8, kMaxHeadSize>>(problem, context);
}

}  // namespace

void attend_sm80(const Problem& problem, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    if (problem.k_cache.dtype == DType::float8_e4m3fn) {
      launch_for_size<T, true>(problem, context);
    } else {
      launch_for_size<T, false>(problem, context);
    }
  });
}

void attend_latent_sm80(const Problem& problem, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    portable::launch<portable::Layout<T, false, kLatentKeySize>>(problem, context);
  });
}

}  // namespace merganser::attention::paged
