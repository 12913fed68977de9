#include "routing/select/long_rows.cuh"

namespace merganser::selection {

template void launch_long_rows<Tier::sm90>(const TopKProblem&, const LongRowPlan&, const Context&);

}  // namespace merganser::selection
