#include "device/dependent_launch.cuh"
#include "rowwise/norm/forward.cuh"

namespace merganser::rowwise {

void launch_chained(const NormProblem& p, const RowConfig& config, const Context& context) {
  dispatch_layout<Tier::sm80>(config, [&]<typename L>(L) {
    if constexpr (L::kRegular) {
      launch_dependent(p.centred ? norm_kernel<L, true, true> : norm_kernel<L, false, true>,
                       launch_shape(config, p.shape.rows), context, p, config);
    }
  });
}

}  // namespace merganser::rowwise
