#include <type_traits>

#include "delta/decode/sm80/step.cuh"
#include "device/dependent_launch.cuh"

namespace merganser::delta::decode {

void run_sm80(const Ragged<StepProblem>& call, const Context& context) {
  if (call.empty()) return;
  const StepProblem& problem = call;
  dispatch_pool(problem, [&]<typename Stored, StateLayout kLayout>() {
    using AnyGroup = HeadsInTurn<kAnyGroup>;
    if (call.packing.packed) return launch_heads<Stored, kLayout, AnyGroup>(call, context);
    if constexpr (!std::is_same_v<Stored, AnyElement>) {
      const int group = problem.has_one_whole_token() ? problem.heads / problem.key_heads : 0;
      if (group == 1) return launch_heads<Stored, kLayout, HeadsInTurn<1>>(problem, context);
      if (group == 2) return launch_heads<Stored, kLayout, HeadsInTurn<2>>(problem, context);
    }
    launch_heads<Stored, kLayout, AnyGroup>(problem, context);
  });
}

}  // namespace merganser::delta::decode
