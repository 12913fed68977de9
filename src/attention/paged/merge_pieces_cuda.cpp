#include "attention/paged/schedule.h"
#include "core/variant.h"

namespace merganser::attention::paged {

void merge_pieces(const Problem& problem, const Plan& plan, const Context& context) {
#ifdef MERGANSER_WITH_SM90
  if (!tier_refusal(Tier::sm90, device_info(context.device))) {
    merge_pieces_sm90(problem, plan, context);
    return;
  }
#endif
  merge_pieces_sm80(problem, plan, context);
}

}  // namespace merganser::attention::paged
