#include "attention/paged/scheduler.h"
#include "core/variant.h"

namespace merganser::attention::paged {

void combine_splits(const Problem& problem, const Plan& plan, const Context& context) {
#ifdef MERGANSER_WITH_SM90
  if (!tier_refusal(Tier::sm90, device_info(context.device))) {
    sm90::launch_combine(problem, plan, context);
    return;
  }
#endif
  sm80::launch_combine(problem, plan, context);
}

}  // namespace merganser::attention::paged
